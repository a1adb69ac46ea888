"""A job's own relays."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from log_relay.jobs import Job, noted
from log_relay.relay import EXIT_WAIT_SECONDS, EXIT_WARNED, relay_arguments, warn_undelivered
from log_utils import Folder, global_rank


@contextmanager
def background_relays(
    run_dir: Folder, trackers: list[str], note_job: bool = False, command: list[str] | None = None
) -> Iterator[Job]:
    """Follows the run's log into each tracker, and on exit gives them a bounded time to finish.

    Each has its own process, so none can take the loop's GIL, its random numbers or its life.
    With `note_job`, rank 0 keeps `command` (or sys.argv) and the outcome in job.json.
    """
    folder = Path(run_dir).absolute()
    job = Job()
    relays: dict[str, subprocess.Popen[bytes]] = {}
    with ExitStack() as stack:
        stack.callback(_wait_for_relays, folder, relays)  # runs after noted() ends, so that they find the outcome
        if note_job and global_rank() == 0:
            with suppress(OSError):  # a note must not fail a job
                stack.enter_context(noted(folder, job, command or sys.argv))
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        for name in trackers:
            argv = [sys.executable, *relay_arguments(folder, name), "--until-stdin"]
            relays[name] = subprocess.Popen(argv, bufsize=0, stdin=subprocess.PIPE, env=env, start_new_session=True)
        yield job


def _wait_for_relays(run_dir: Path, relays: dict[str, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    for pipe in filter(None, (relay.stdin for relay in relays.values())):
        with suppress(OSError), pipe:
            pipe.write(b"\n")  # closing is not enough: forked children share the pipe
    for name, relay in relays.items():
        with suppress(subprocess.TimeoutExpired):
            relay.wait(max(0, deadline - time.monotonic()))
        if relay.returncode not in (0, EXIT_WARNED):
            is_late = relay.returncode in (None, -signal.SIGALRM)
            with suppress(OSError):
                os.killpg(relay.pid, signal.SIGKILL)
            relay.wait()
            warn_undelivered(run_dir, name, "not done in time" if is_late else "its process died")
