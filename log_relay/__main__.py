"""The command `python log_utils.py relay`."""

import argparse
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from log_relay.relay import EXIT_WAIT_SECONDS, EXIT_WARNED, Relay
from log_relay.trackers import parse_trackers
from log_utils import METRICS_FILE


def main() -> int:
    parser = argparse.ArgumentParser(description="Sends a tracker the records that it lacks.", allow_abbrev=False)
    parser.add_argument("command", choices=["relay"])
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--to", required=True, help="wandb, tensorboard or module:factory; or a,b")
    parser.add_argument("--follow", action="store_true", help="keep up with a run until stopped")
    parser.add_argument("--until-stdin", dest="of_a_job", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    trackers = [args.to] if args.of_a_job else parse_trackers(args.to)
    if not (args.run / METRICS_FILE).exists() and not args.of_a_job:
        if not args.follow:
            raise SystemExit(f"error: {args.run} has no {METRICS_FILE}; check the path, or wait with --follow")
        print(f"waiting for a run in {args.run}", flush=True)
    relays = [Relay(args.run.resolve(), name, args.follow or args.of_a_job, args.of_a_job) for name in trackers]

    def finish(seconds_for_records: float) -> None:
        for relay in relays:
            relay.deadline = time.monotonic() + seconds_for_records
            relay.following = False
        signal.alarm(EXIT_WAIT_SECONDS)  # ends the process even if a tracker hangs

    def finish_with_the_job() -> None:
        os.read(0, 1)  # returns when the job says so, or dies
        finish(0.75 * EXIT_WAIT_SECONDS)

    def on_signal(number: int, frame: object) -> None:
        if not args.of_a_job:  # a signal to a whole job must leave its relay alive, to send the last record
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends it at once
            finish(1)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
            signal.signal(number, on_signal)
    if args.of_a_job:
        threading.Thread(target=finish_with_the_job, daemon=True).start()
    with ThreadPoolExecutor(max(1, len(relays))) as pool:
        delivered = list(pool.map(Relay.run, relays))
    return 0 if all(delivered) else EXIT_WARNED


if __name__ == "__main__":
    raise SystemExit(main())
