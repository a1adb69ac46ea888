"""Writes and renames files so that a kill loses none."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from log_utils import Record
from plumbing.messages import say


@contextmanager
def atomic_write(path: Path) -> Iterator[Any]:
    """The file is whole and on the disk, or is as it was."""
    unfinished = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # some mounts cannot sync a folder
        os.fsync(folder)
    os.close(folder)


def set_aside(path: Path, suffix: str) -> None:
    names = (path.with_suffix(suffix + (f".{count}" if count > 1 else "")) for count in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    path.replace(aside)
    say(f"{path} is now {aside.name}")


def write_json(path: Path, content: Record) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def read_json(path: Path) -> Record:
    """Empty for a file that is missing, or holds no JSON object."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        return content if isinstance(content, dict) else {}
    return {}
