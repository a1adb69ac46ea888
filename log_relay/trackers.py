"""Finds a tracker by its name. Leaving one without an error promises that all it was given has been delivered."""

import importlib.util
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from log_relay.to_tensorboard import tensorboard_tracker
from log_relay.to_wandb import wandb_tracker
from log_utils import Record, Sink

Tracker = Callable[[Path, Record], AbstractContextManager[Sink]]
BUILT_IN_TRACKERS: dict[str, Tracker] = {"wandb": wandb_tracker, "tensorboard": tensorboard_tracker}


class TrackerNotFoundError(ValueError):
    """A mistyped tracker, or one whose package is missing."""


def load_tracker(name: str) -> Tracker:
    if name in BUILT_IN_TRACKERS:
        if importlib.util.find_spec(name) is None:
            raise TrackerNotFoundError(f"tracker {name} needs its package: pip install {name}")
        return BUILT_IN_TRACKERS[name]
    if not re.fullmatch(r"\w[\w.]*:\w+", name):
        known = ", ".join(BUILT_IN_TRACKERS)
        raise TrackerNotFoundError(f"unknown tracker {name!r}; use none, {known} or module:factory")
    module, factory = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), factory)
    except (ImportError, AttributeError) as error:
        fix = "check the spelling, or pip install what is missing"
        raise TrackerNotFoundError(f"tracker {name}: {error}; {fix}") from error


def parse_trackers(names: str) -> list[str]:
    """Splits a value of --trackers, and raises TrackerNotFoundError for one that cannot exist."""
    chosen = dict.fromkeys(name.strip() for name in names.split(","))
    trackers = [name for name in chosen if name.lower() not in ("", "none")]
    for name in trackers:
        try:
            load_tracker(name)
        except Exception as error:  # any other fault is the relay's to report: it must not stop a run
            if isinstance(error, TrackerNotFoundError):
                raise
    return trackers
