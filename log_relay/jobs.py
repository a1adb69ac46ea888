"""The job's note, job.json: its command and how it ended, for relays on any machine."""

import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from log_relay.files import is_in_place, read_json, try_lock, write_json
from log_utils import METRICS_FILE, Record, hide_secrets

JOB_FILE = "job.json"
LOCK_FILE = "job.lock"  # not the loop's train.lock, which closing a descriptor of ours would release
SILENCE_SECONDS = 600  # without a record, after which a job whose lock cannot be seen is taken for killed


@dataclass
class Job:
    """Set `exit_code` before leaving: 0 for a clean end, 1 for an error, 128 plus the signal for a preemption."""

    exit_code: int = 0


@contextmanager
def noted(run_dir: Path, job: Job, command: list[str]) -> Iterator[None]:
    """Writes job.json on entry, and adds the exit code on leaving. In between, a lock shows that the job lives."""
    note = {
        "command": [sys.executable, *hide_secrets(command)],
        "program": os.path.abspath(command[0]),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": time.time(),
        "exit_code": None,
    }
    with (run_dir / LOCK_FILE).open("ab") as lock:
        if not try_lock(lock):
            raise BlockingIOError("the note is another job's")
        write_json(run_dir / JOB_FILE, note)
        try:
            yield
        except SystemExit as error:
            job.exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
            raise
        except BaseException as error:
            job.exit_code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
            raise
        finally:
            with suppress(OSError):
                if is_in_place(lock):
                    write_json(run_dir / JOB_FILE, note | {"exit_code": int(job.exit_code)})


def read_job(run_dir: Path) -> Record:
    """The note of the folder's latest job, or {}. Its exit_code is None while it runs, and 137 if it vanished."""
    with suppress(OSError, KeyError, TypeError):  # a damaged note must not hold back the records
        job = read_json(run_dir / JOB_FILE)
        if job["exit_code"] is None and not _is_alive(run_dir, job):
            ended_meanwhile = read_json(run_dir / JOB_FILE) != job
            return read_job(run_dir) if ended_meanwhile else job | {"exit_code": 128 + signal.SIGKILL}
        return job
    return {}


def runs_here(job: Record) -> bool:
    return job["host"] == socket.gethostname()


def _is_alive(run_dir: Path, job: Record) -> bool:
    if runs_here(job) and job["pid"] == os.getpid():
        return True  # closing the lock's file, below, would release our own lock
    try:
        with (run_dir / LOCK_FILE).open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)  # only asks, so it never turns a starting job away
        if runs_here(job):
            return False
    except OSError as error:
        if isinstance(error, (BlockingIOError, PermissionError)):
            return True
    # Some mounts have no locks, or show none to other machines.
    changes = [path.stat().st_mtime for path in (run_dir / JOB_FILE, run_dir / METRICS_FILE) if path.exists()]
    return time.time() - max(changes, default=0) < SILENCE_SECONDS
