"""Finds a tracker by its name."""

import importlib
import importlib.util
import os
import re
import sys

from log_relay.to_tensorboard import tensorboard_tracker
from log_relay.to_wandb import wandb_tracker
from log_relay.trackers import Tracker

BUILT_IN_TRACKERS: dict[str, Tracker] = {"wandb": wandb_tracker, "tensorboard": tensorboard_tracker}


class TrackerNotFoundError(ValueError):
    """A mistyped tracker, or one whose package is missing."""


def load_tracker(name: str) -> Tracker:
    if name in BUILT_IN_TRACKERS:
        if importlib.util.find_spec(name) is None:
            raise TrackerNotFoundError(f"tracker {name} needs its package: pip install {name}")
        return BUILT_IN_TRACKERS[name]
    if not re.fullmatch(r"\w[\w.]*:\w+", name):
        raise TrackerNotFoundError(
            f"unknown tracker {name!r}; use none, {', '.join(BUILT_IN_TRACKERS)} or module:factory"
        )
    module, factory = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), factory)
    except (ImportError, AttributeError) as error:
        raise TrackerNotFoundError(
            f"tracker {name}: {error}; check the spelling, or pip install what is missing"
        ) from error


def parse_trackers(names: str) -> list[str]:
    """Splits a value of --trackers, and raises TrackerNotFoundError for one that cannot exist."""
    chosen = dict.fromkeys(name.strip() for name in names.split(","))
    trackers = [name for name in chosen if name.lower() not in ("", "none")]
    for name in trackers:
        try:
            load_tracker(name)
        except TrackerNotFoundError:
            raise
        except Exception:  # any other fault is the relay's to report: it must not stop a run
            continue
    return trackers
