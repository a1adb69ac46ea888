"""Ends a process that hangs, and shows its stack.

It watches from another process. A thread could not run while a hang holds the GIL, and a timer would count the time
for which a job is suspended.
"""

import ctypes
import faulthandler
import os
import select
import signal
import subprocess
import sys
import typing
from contextlib import suppress
from typing import Any

import psutil

HUNG = signal.SIGVTALRM  # programs rarely use it; its number becomes the exit code
LIBC = ctypes.CDLL(None)
TICK_SECONDS = 0.5


class Watchdog:
    def __init__(self, timeout: float) -> None:
        LIBC.signal(HUNG, LIBC._exit)  # it needs no GIL, and ends a container's first process too, as no signal does
        faulthandler.register(HUNG, file=2, chain=True)
        command = [sys.executable, "-P", __file__, str(os.getpid()), str(timeout)]
        self.process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
        self.pipe = typing.cast(Any, self.process.stdin)
        os.set_blocking(self.pipe.fileno(), False)

    def note_progress(self) -> None:
        with suppress(OSError):  # a watchdog that someone has killed must not cost the run
            self.pipe.write(b".")

    def close(self) -> None:
        with self.process:
            self.process.kill()
        faulthandler.unregister(HUNG)
        LIBC.signal(HUNG, None)


def watch(pid: int, timeout: float) -> None:
    """It counts its own ticks, and only those in which the job may run."""
    job = psutil.Process(pid)
    quiet_seconds = 0.0
    while quiet_seconds < timeout + 1:  # progress is told at most once a second
        has_news = select.select([0], [], [], TICK_SECONDS)[0]
        if os.getppid() != pid or (has_news and not os.read(0, 4096)):
            return
        if has_news:
            quiet_seconds = 0.0
        elif job.status() != psutil.STATUS_STOPPED:
            quiet_seconds += TICK_SECONDS
    with suppress(OSError):  # the terminal may be gone
        print(f"error: no progress for --timeout {timeout:g} seconds, at this place:", file=sys.stderr, flush=True)
    job.send_signal(HUNG)
    select.select([0], [], [], 5)
    job.kill()  # a read from a dead mount heeds no other signal


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        watch(int(sys.argv[1]), float(sys.argv[2]))
