"""The time from the command to the end of the first step, on the toy MLP, beside a bare loop's.

python tests/benchmark/start_up.py [--rounds 9]
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time

from scratch import HERE, environment, template_with

NAMES = ["bare", "template", "minimal"]


def seconds_to_the_first_step(folder, name):
    shutil.rmtree(folder / f"{name}_run", ignore_errors=True)
    command = [sys.executable, "contenders.py", name, "cpu", "mlp"]
    began = time.time()
    output = subprocess.check_output(command, cwd=folder, env=environment(), text=True)
    return float(output.split()[-1]) - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9, help="launches of each, after one that warms the caches")
    args = parser.parse_args()
    with template_with(HERE / "mlp") as folder:
        seconds_to_the_first_step(folder, "template")
        rounds = [{name: seconds_to_the_first_step(folder, name) for name in NAMES} for _ in range(args.rounds)]
    print("contender  seconds  over bare: median (range)")
    for name in NAMES:
        seconds = statistics.median(times[name] for times in rounds)
        ratios = [times[name] / times["bare"] for times in rounds]
        print(f"{name:10} {seconds:7.2f}  {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    main()
