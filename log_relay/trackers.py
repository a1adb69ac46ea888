"""Finds a tracker by its name. Only a flag may give one, never a file of the run: importing a module runs its code."""

import importlib.util
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from log_relay.to_tensorboard import tensorboard_tracker
from log_relay.to_wandb import wandb_tracker
from log_utils import Record, Sink

Tracker = Callable[[Path, Record], AbstractContextManager[Sink]]
BUILT_IN_TRACKERS: dict[str, Tracker] = {"wandb": wandb_tracker, "tensorboard": tensorboard_tracker}


def load_tracker(name: str) -> Tracker:
    if name in BUILT_IN_TRACKERS:
        if importlib.util.find_spec(name) is None:
            raise SystemExit(f"error: tracker {name} needs its package; pip install {name}")
        return BUILT_IN_TRACKERS[name]
    if not re.fullmatch(r"\w[\w.]*:\w+", name):
        raise SystemExit(f"error: unknown tracker {name!r}; use none, wandb, tensorboard or module:factory")
    module, factory = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), factory)
    except (ImportError, AttributeError) as error:
        raise SystemExit(f"error: tracker {name}: {error}; check the spelling, or install what is missing") from error


def parse_trackers(names: str) -> list[str]:
    """Splits a value of --trackers, and exits with an error at one that cannot be found."""
    chosen = dict.fromkeys(name.strip() for name in names.split(","))
    trackers = [name for name in chosen if name.lower() not in ("", "none")]
    for name in trackers:
        with suppress(Exception):  # any other fault is the relay's to report: it must not stop a run
            load_tracker(name)
    return trackers
