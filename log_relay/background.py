"""A job's own relays."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from log_relay.files import LOCK_FILE, holding_lock
from log_relay.jobs import Job, noted
from log_relay.relay import EXIT_WAIT_SECONDS, EXIT_WARNED, relay_arguments, warn_undelivered
from log_utils import _rank


@contextmanager
def background_relays(
    run_dir: os.PathLike[str] | str, trackers: list[str], note_job: bool = False, command: list[str] | None = None
) -> Iterator[Job]:
    """Follows the run's log into each tracker, and on exit gives them a bounded time to finish.

    Each has its own process, so none can take the loop's GIL, its random numbers or its life.
    With `note_job`, rank 0 keeps job.json, from which any relay learns the job's command and outcome.
    """
    folder = Path(run_dir).absolute()
    job = Job()
    with ExitStack() as stack:
        relays: dict[str, subprocess.Popen[bytes]] = {}
        lock = None
        if note_job and _rank() == 0:
            with suppress(OSError):  # relays see by this lock that the job lives; taking it twice is fine
                lock = stack.enter_context(holding_lock(folder / LOCK_FILE))
        stack.callback(_wait_for_relays, folder, relays)  # runs last, so that the relays find the outcome
        if lock is not None:
            stack.enter_context(noted(folder, job, command or sys.argv))
        for name in trackers:
            relays[name] = subprocess.Popen(
                [sys.executable, *relay_arguments(folder, name), "--until-stdin"],
                stdin=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        yield job


def _wait_for_relays(run_dir: Path, relays: dict[str, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    for relay in relays.values():
        assert relay.stdin
        with suppress(OSError), relay.stdin:
            relay.stdin.write(b"\n")  # closing is not enough: forked children share the pipe
    for name, relay in relays.items():
        with suppress(subprocess.TimeoutExpired):
            relay.wait(max(0, deadline - time.monotonic()))
        if relay.returncode not in (0, EXIT_WARNED):
            with suppress(OSError):
                os.killpg(relay.pid, signal.SIGKILL)
            late = relay.returncode in (None, -signal.SIGALRM)
            cause = f"not done after {EXIT_WAIT_SECONDS} s" if late else "its process died"
            warn_undelivered(run_dir, name, cause)
            relay.wait()
