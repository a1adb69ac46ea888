"""Atomic writes and locks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from log_utils import Record


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Record) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content).encode())


def read_json(path: Path) -> Record:
    """Gives {} for a file that is missing or damaged, which must not hold back the records."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return {}


def try_lock(file: IO[bytes]) -> bool:
    """False if another process holds the lock. It lasts until this one closes any descriptor of the file."""
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)  # unlike flock, it does not pass to forked children
    except OSError as error:
        return not isinstance(error, (BlockingIOError, PermissionError))  # else the mount has no locks
    return True


def is_in_place(lock: IO[bytes]) -> bool:
    """False once its folder has been removed, after which another run may have that name."""
    return os.path.exists(lock.name) and os.path.samestat(os.stat(lock.name), os.fstat(lock.fileno()))
