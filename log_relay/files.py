"""A run's files: atomic writes, locks, and the rollback of its log."""

import json
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from log_utils import METRICS_FILE, Record, _warn

CONFIG_FILE = "config.json"
JOB_FILE = "job.json"
LOCK_FILE = "train.lock"


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync_to_disk(partial)
        partial.replace(path)
        with suppress(OSError):  # some mounts cannot sync a folder
            sync_to_disk(path.parent)
    except OSError as error:
        if error.filename:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error  # a failed write names no file
    finally:
        partial.unlink(missing_ok=True)


def _open_locked(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)  # unlike flock, it does not pass to forked children, which outlive a kill
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    except OSError as error:
        _warn(f"cannot lock {path} ({error.strerror}); make sure that nothing else writes there")
    return descriptor


def try_lock(path: Path) -> bool:
    """Locks `path` until this process ends, however it ends. False if another one holds it."""
    return _open_locked(path) is not None


@contextmanager
def holding_lock(path: Path) -> Iterator[int | None]:
    """Yields the locked descriptor, or None if another process holds it. Closing any descriptor of it unlocks."""
    descriptor = _open_locked(path)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def write_json(path: Path, content: Record) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content).encode())


def read_json(path: Path) -> Record:
    with suppress(FileNotFoundError):
        return json.loads(path.read_bytes())
    return {}


def read_sample(read: Callable[[Path], Any], path: str) -> Any:
    try:
        return read(Path(path))
    except Exception as error:  # one damaged sample must not hold back every later record
        _warn(f"skipped the sample {path}: {error}")


def parse_record(line: bytes) -> Record:
    """Gives {} for a damaged line."""
    with suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int and line.endswith(b"\n"):
            return record
    return {}


def rewind_metrics(run_dir: Path, step: int) -> Record:
    """Moves what follows `step` into metrics.abandoned.jsonl. Returns the last record that stays."""
    last: Record = {}
    with (run_dir / METRICS_FILE).open("a+b") as file:
        if not (end := file.tell()):
            return last
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_COPY) as log:
            while end and not last:  # from the end, so that the cost does not grow with the log
                start = log.rfind(b"\n", 0, end - 1) + 1
                record = parse_record(log[start:end])
                if record and record["step"] <= step:
                    last = record
                else:
                    end = start
            tail = log[end:]
        if tail:
            abandoned = run_dir / "metrics.abandoned.jsonl"
            with abandoned.open("ab") as aside:
                aside.write(tail.removesuffix(b"\n") + b"\n")
            sync_to_disk(abandoned)
            file.truncate(end)
    return last
