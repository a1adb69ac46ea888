"""Every way that a run ends early: a signal, a call of stop_run, a failure or a hang."""

import faulthandler
import math
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor

from plumbing.job.ranks import RANK, from_every_rank, max_over_ranks
from plumbing.job.scope import Scope
from plumbing.job.workers import STOP_SIGNALS, kill_loader_workers, loader_workers, show_worker_stacks

UNDER_TORCHRUN = dist.is_torchelastic_launched()
PARENT = os.getppid()
NO_SIGNAL = -1  # Watchdog.stop, when something else has stopped the run
GRACE_SECONDS = 3  # past --timeout, for a rank to give up on its loader and tell the others
DEBUGGERS = ("bdb", "pdb", "pydevd")


def stop_run(reason: str = "stop_run was called") -> None:
    """Ends the run for good, after this step: it saves, records and exits 0. Any rank may call it alone."""
    Scope.current.reasons.append(str(reason))


def stop_with_error(cause: str) -> None:
    """Like stop_run, for a fault that leaves the state whole. The job exits 1, and a rerun goes on."""
    Scope.current.failures.append(cause)


class Watchdog:
    """Turns one rank's wish to stop into a decision of all, and a hang into an error."""

    def __init__(self, timeout: float, start: bool = True) -> None:
        self.timeout = timeout
        self.scope = Scope.current
        self.received = 0  # the signal that this rank has had
        self.stop = 0  # what all ranks have agreed on: a signal's number, or NO_SIGNAL
        self.reason = self.failure = ""
        self.idle_seconds = 0.0
        self.interruptible = False
        self.before_exit: Callable[[], Any] = lambda: None  # at a hang
        self.loop_thread = threading.current_thread()
        self.is_over = threading.Event()
        self.thread = threading.Thread(target=self.watch, args=(timeout,), name="watchdog", daemon=True)
        if start:
            self.start()

    def start(self) -> None:
        """From here on, a signal saves and stops, and a hang is an error."""
        if self.thread.ident:
            return
        for number in STOP_SIGNALS if self.loop_thread is threading.main_thread() else ():
            before = signal.getsignal(number)
            if number != signal.SIGHUP or before != signal.SIG_IGN:  # as nohup leaves it
                signal.signal(number, self.on_signal)
                self.scope.leaving.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        self.thread.start()
        self.scope.leaving.callback(self.thread.join)
        self.scope.leaving.callback(self.is_over.set)

    @property
    def is_overdue(self) -> bool:
        return self.idle_seconds > self.timeout

    def on_signal(self, number: int, frame: object) -> None:
        leave_closed_terminal()
        if number == signal.SIGINT and not self.received and RANK == 0:
            os.write(2, b"\nsaving, and then stopping; a second Ctrl-C would lose the steps since the last save\n")
        self.received = self.received or number
        if not UNDER_TORCHRUN:  # which repeats a signal that the ranks may have had already
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self.interruptible:
            self.interruptible = False
            raise KeyboardInterrupt

    def unless_stopped(self, fn: Callable[[], Any]) -> Any:
        """Calls `fn`, but gives it up at a signal: the time before the kill is for saving."""
        result = None
        with suppress(KeyboardInterrupt):
            try:
                self.interruptible = True
                result = None if self.received else fn()
            finally:
                self.interruptible = False
        return result

    def watch(self, timeout: float) -> None:
        self.timeout = timeout
        while not self.has_hung():
            if self.is_over.wait(0.5):
                return
            self.idle_seconds += 0.5  # not the clock's time: a suspended job has not hung
            if UNDER_TORCHRUN and os.getppid() != PARENT:  # orphans would keep the folder locked
                os.kill(os.getpid(), signal.SIGTERM)
        with suppress(OSError):
            cause = f"rank {RANK} made no progress within --timeout {timeout:g}"
            print(f"error: {cause}; it is here:", file=sys.stderr)
            faulthandler.dump_traceback()
        show_worker_stacks()
        self.before_exit()
        kill_loader_workers()
        os._exit(1)

    def has_hung(self) -> bool:
        stack = traceback.walk_stack(sys._current_frames().get(self.loop_thread.ident or 0))
        if any(frame.f_globals.get("__name__") in DEBUGGERS for frame, _ in stack):
            self.idle_seconds = min(self.idle_seconds, 0.0)
        return self.idle_seconds > self.timeout + (GRACE_SECONDS if loader_workers() else 0)

    def vote(self, alarm: Tensor | None = None) -> int:
        """Is the run to stop? A collective, and the sign of progress. `alarm` is ignored.

        Once a failure is known, no more votes are held: so a rank that has raised can join the others at any of them.
        """
        self.idle_seconds = 0.0
        if self.failure:
            return self.stop
        reasons, failures = self.scope.reasons, self.scope.failures
        number, requests = max_over_ranks(self.received, len(reasons) + len(failures))
        if requests:
            self.reason = next(filter(None, from_every_rank(reasons[:1])), [""])[0]
            self.failure = next(filter(None, from_every_rank(failures[:1])), [""])[0]
        self.stop = number or (NO_SIGNAL if requests else 0)
        return self.stop

    def must_hurry(self) -> bool:
        """Votes. After a signal or a failure there is time to save, but not to evaluate."""
        return self.vote() > 0 or bool(self.failure)

    def give_up_on_loader(self) -> None:
        show_worker_stacks()
        kill_loader_workers()
        stop_with_error(
            f"a loader worker of rank {RANK} made no progress within --timeout {self.timeout:g}, at the place shown "
            "above; mend the data, or raise --timeout"
        )

    def finish(self) -> int:
        """Stops watching, and returns the exit code."""
        self.idle_seconds = -math.inf
        if self.failure:
            return 1
        return 128 + self.stop if self.stop > 0 else 0


def leave_closed_terminal() -> None:
    """A print to a terminal or a pipe that has gone would raise an error before the run has saved."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)
    for descriptor, event in outputs.poll(0):
        if event & (select.POLLHUP | select.POLLERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
