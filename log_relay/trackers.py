"""What trackers and the relay share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from log_utils import Record, Sink, _warn

Tracker = Callable[[Path, Record], AbstractContextManager[Sink]]

# Whether the line before the record in hand has the same step. Only a relay can tell that from a redone step.
continues_step: ContextVar[bool] = ContextVar("continues_step", default=False)


class StartOver(RuntimeError):
    """The tracker has none of what it was sent, so the relay sends the whole log again."""


class TryAgain(ConnectionError):
    """The tracker's own helper process has died, so the relay opens the tracker once more."""


def read_sample(read: Callable[[Path], Any], path: str) -> Any:
    try:
        return read(Path(path))
    except Exception as error:  # one damaged sample must not hold back every later record
        _warn(f"skipped the sample {path}: {error}")
        return None
