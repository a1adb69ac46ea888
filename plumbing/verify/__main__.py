"""Tests the fork in this folder, by comparing short runs that must agree: python -m plumbing.verify FLAGS"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from plumbing.verify.launching import Crash
from plumbing.verify.rows import ROWS, judge
from plumbing.verify.runs import Runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--script", default="train.py", help="the script to test, which gets all other flags")
    parser.add_argument("--verify-steps", type=int, default=8, help="steps in each run (default: 8)")
    args, flags = parser.parse_known_args()
    if not Path(args.script).is_file() or args.verify_steps < 4 or "RANK" in os.environ:
        parser.error(f"run this with plain python, in the folder of {args.script}, for at least 4 steps")
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    print(f"comparing runs of {args.script}, of up to {args.verify_steps} steps each", flush=True)
    has_failed = False
    with tempfile.TemporaryDirectory(prefix="verify_") as folder:
        try:
            runs = Runs(args.script, flags, Path(folder), args.verify_steps)
            for row in ROWS:
                verdict = judge(row, runs)
                print(verdict, flush=True)
                has_failed |= ": FAILS: " in verdict
        except Crash as crash:
            print(f"error: {crash}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
