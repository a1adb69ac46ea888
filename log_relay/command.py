"""The command `python log_utils.py relay`."""

import argparse
import io
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from log_relay.relay import EXIT_WAIT_SECONDS, EXIT_WARNED, Relay
from log_relay.trackers import TrackerNotFoundError, parse_trackers
from log_utils import METRICS_FILE


class _Terminal(io.FileIO):
    """Drops what a closed terminal no longer takes, so that no tracker fails over a print."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def _outlive_the_terminal() -> None:
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with suppress(OSError):  # it may be closed
            terminal = _Terminal(descriptor, "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(terminal, errors="backslashreplace", line_buffering=True))


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Sends a tracker the records of a run that it lacks.", allow_abbrev=False
    )
    parser.add_argument("command", choices=["relay"])
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--to", required=True, help="wandb, tensorboard or module:factory; or a,b")
    parser.add_argument("--follow", action="store_true", help="keep up with a run until stopped")
    parser.add_argument("--until-stdin", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    _outlive_the_terminal()
    try:
        trackers = [args.to] if args.until_stdin else parse_trackers(args.to)
    except TrackerNotFoundError as error:
        parser.error(str(error))
    if not (args.run / METRICS_FILE).exists() and not args.until_stdin:
        if not args.follow:
            parser.error(f"{args.run} has no {METRICS_FILE}; check the path, or wait with --follow")
        print(f"waiting for a run in {args.run}", flush=True)

    interrupted = threading.Event()
    following = args.follow or args.until_stdin
    relays = [Relay(args.run.resolve(), name, following, args.until_stdin, interrupted) for name in trackers]

    def interrupt(number: int, frame: object) -> None:
        interrupted.set()
        if number != signal.SIGHUP:  # a closing terminal sends that one twice
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(EXIT_WAIT_SECONDS)  # ends the process even if the tracker hangs

    def finish_with_the_job() -> None:
        os.read(0, 1)  # returns when the job says so, or dies
        for relay in relays:
            relay.deadline = time.monotonic() + 0.75 * EXIT_WAIT_SECONDS
            relay.following = False
        signal.alarm(EXIT_WAIT_SECONDS)

    stop_signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        stop_signals.append(signal.SIGHUP)
    for number in stop_signals:
        # A signal to the whole job must leave its relay alive, to send the last record.
        signal.signal(number, (lambda *_: None) if args.until_stdin else interrupt)
    if args.until_stdin:
        threading.Thread(target=finish_with_the_job, daemon=True).start()
    with ThreadPoolExecutor(max(1, len(trackers))) as pool:
        delivered = list(pool.map(Relay.run, relays))
    return 0 if all(delivered) else EXIT_WARNED
