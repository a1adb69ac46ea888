"""Signals, errors and hangs, and the ranks' vote on stopping."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from plumbing.job.signals import STOP_SIGNALS, signals_held
from plumbing.job.watchdog import Watchdog
from plumbing.messages import show_error
from plumbing.ranks import gather, max_over_ranks

REQUESTED, FAILED = 1, 1000  # the least and the most urgent wish to stop; a signal's is 128 plus its number


class Interrupted(BaseException):
    """Cuts short what a stopping job has no time for."""


class Stop:
    """Turns one rank's wish to stop into a decision of all, and a hang into an exit that shows the stack."""

    def __init__(self) -> None:
        self.wish = 0  # this rank's
        self.verdict = 0  # of the last vote
        self.reason: str | None = None  # of a request
        self.watchdog: Watchdog | None = None
        self.noted_at = -math.inf
        self.is_interruptible = False
        self.parent = os.getppid()
        self.undo = ExitStack()  # what watch() has changed

    def request(self, reason: str) -> None:
        """Ends the run for good after this step: it saves and exits 0. Any rank may call it alone."""
        self.reason = reason
        self.wish = max(self.wish, REQUESTED)

    def vote(self) -> bool:
        """Is the run to stop? A collective, and the sign of progress.

        After a signal or an error no more votes are held, so a rank that has failed can join the others at any vote.
        """
        self.note_progress()
        if self.verdict <= REQUESTED:
            (self.verdict,) = max_over_ranks([self.wish])
            if self.verdict == REQUESTED:
                self.reason = max(reason or "" for reason in gather(self.reason))
        return bool(self.verdict)

    def check(self) -> None:
        """Votes. After a signal or an error there is time to save, and for nothing else."""
        self.vote()
        if self.verdict > REQUESTED:
            raise Interrupted

    @property
    def exit_code(self) -> int:
        if FAILED in (self.wish, self.verdict):
            return 1
        return self.verdict if self.verdict > REQUESTED else 0

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """An error inside is shown, and stops the run at the next vote, with a save."""
        try:
            yield
        except Interrupted:
            pass
        except (Exception, SystemExit) as error:
            self.wish = FAILED
            show_error(error)

    @contextmanager
    def unless_signalled(self) -> Iterator[None]:
        """A signal raises Interrupted inside, so put no collective there."""
        try:
            self.is_interruptible = True
            if self.wish > REQUESTED:
                raise Interrupted
            yield
        finally:
            self.is_interruptible = False

    def on_signal(self, number: int, frame: Any) -> None:
        self.wish = self.wish if self.wish > REQUESTED else 128 + number
        if number == signal.SIGINT and not dist.is_torchelastic_launched():  # which repeats the terminal's signal
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with suppress(OSError):
                os.write(2, b"\nsaving, and then stopping; a second Ctrl-C would lose the steps since the last save\n")
        if self.is_interruptible:
            self.is_interruptible = False
            raise Interrupted

    def on_audit(self, event: str, arguments: Any) -> None:
        """At a debugger's prompt, time may pass and Ctrl-C is the debugger's."""
        if event in ("builtins.breakpoint", "pdb.Pdb") and self.watchdog and os.getppid() == self.parent:
            self.stop_watching()
            with suppress(ValueError):  # off the main thread
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def note_progress(self) -> None:
        if self.watchdog and time.monotonic() > self.noted_at + 1:  # a word in each step would slow a small model
            self.noted_at = time.monotonic()
            self.watchdog.note_progress()
            if dist.is_torchelastic_launched() and os.getppid() != self.parent:  # orphans would keep the folder locked
                self.wish = max(self.wish, 128 + signal.SIGTERM)

    def watch(self, timeout: float) -> None:
        """Until the `with` block ends, a signal is a wish to stop, and `timeout` seconds without a vote are a hang."""
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            before = signal.getsignal(number)
            if number != signal.SIGHUP or before != signal.SIG_IGN:  # as nohup leaves it
                signal.signal(number, self.on_signal)
                self.undo.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        sys.addaudithook(self.on_audit)
        with signals_held():
            self.watchdog = Watchdog(timeout)
        limit_collectives(timedelta(days=365))  # their own clock would run on while the job is suspended
        self.undo.callback(limit_collectives, timedelta(seconds=timeout + 30))
        self.undo.callback(self.stop_watching)
        self.note_progress()

    def stop_watching(self) -> None:
        if self.watchdog:
            self.watchdog.close()
            self.watchdog = None

    def __enter__(self) -> "Stop":
        return self

    def __exit__(self, *error: Any) -> None:
        self.undo.close()


def limit_collectives(limit: timedelta) -> None:
    group: Any = dist.group.WORLD
    if group is not None:
        with suppress(RuntimeError):  # not every backend can
            group.set_timeout(limit)
