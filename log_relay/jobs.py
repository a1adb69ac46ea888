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

from log_relay.files import JOB_FILE, LOCK_FILE, read_json, write_json
from log_utils import METRICS_FILE, Record

KILLED = 128 + 9  # the exit code of a job that could not note its own
SILENCE_SECONDS = 600  # without a record, after which a job on another machine may be taken for killed


@dataclass
class Job:
    """Set `exit_code` before leaving: 0 for a clean end, 1 for an error, 128 plus the signal for a preemption."""

    exit_code: int = 0


@contextmanager
def noted(run_dir: Path, job: Job, command: list[str]) -> Iterator[None]:
    """Writes job.json on entry, and adds the exit code on leaving. It never fails a job."""
    note: Record = {"command": [sys.executable, *command], "program": os.path.abspath(command[0]), "exit_code": None}
    note |= {"host": socket.gethostname(), "pid": os.getpid(), "started": time.time()}
    with suppress(OSError):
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
        with suppress(OSError, ValueError):
            if read_json(run_dir / JOB_FILE) == note:  # else the folder is gone, or another job's
                write_json(run_dir / JOB_FILE, note | {"exit_code": int(job.exit_code)})


def runs_here(job: Record) -> bool:
    return job.get("host") == socket.gethostname()


def _is_alive(run_dir: Path, job: Record) -> bool:
    if runs_here(job) and job["pid"] == os.getpid():
        return True  # closing the lock's file, below, would release our own lock
    try:
        with (run_dir / LOCK_FILE).open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)  # only asks, so it never turns a starting job away
    except (BlockingIOError, PermissionError):
        return True
    except OSError:  # this mount has no locks
        with suppress(OSError):
            if runs_here(job):
                os.kill(job["pid"], 0)
                return True
    return False


def read_job(run_dir: Path) -> Record:
    """The note of the folder's latest job, or {}. Its exit_code is None while it runs, and KILLED if it vanished."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged note must not hold back the records
        job = read_json(run_dir / JOB_FILE)
        if job["exit_code"] is None and not _is_alive(run_dir, job):
            ended_meanwhile = read_json(run_dir / JOB_FILE) != job
            return read_job(run_dir) if ended_meanwhile else job | {"exit_code": KILLED}
        return job
    return {}


def is_over(run_dir: Path, job: Record) -> bool:
    """Some mounts show no lock to other machines, and there a living job looks killed."""
    if job.get("exit_code") != KILLED or runs_here(job):
        return job.get("exit_code") is not None
    files = [run_dir / JOB_FILE, run_dir / METRICS_FILE]
    return time.time() - max(file.stat().st_mtime for file in files if file.exists()) > SILENCE_SECONDS
