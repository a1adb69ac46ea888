"""What every long job needs and nobody edits. train.py calls it, and it never drives the loop.

The names in __all__ are public, and stay. Everything else in this package is private.
Each subfolder imports only from those before it: job, data, step, saving. Above them stand start.py, between_steps.py
and run.py, whose Run they name only in annotations. images/, verify.py and compat/ stand aside.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from plumbing.data.batches import Batches, MicroBatch
from plumbing.job.watchdog import stop_run
from plumbing.run import Run
from plumbing.saving.checkpoints import Checkpoints
from plumbing.saving.state import Values
from plumbing.step.gradients import Gradients
from plumbing.step.model import prepare_model
from plumbing.step.outputs import read_output
from plumbing.step.weights import Averages

__all__ = [
    "Averages",
    "Batches",
    "Checkpoints",
    "Gradients",
    "MicroBatch",
    "Run",
    "Values",
    "graphed",
    "prepare_model",
    "read_output",
    "released_names",
    "stop_run",
]


def graphed(net: Any, device: Any) -> Any:
    """`net`, with its passes replayed as CUDA graphs. A fork that does without may delete step/graphs/."""
    return importlib.import_module("plumbing.step.graphs").graphed(net, device)


def released_names(train: dict[str, Any]) -> Callable[[str], Any]:
    """A module's __getattr__ that finds, in compat/, the names that train.py once had."""

    def find(name: str) -> Any:
        wanted = name == "__all__" or not name.startswith("_")
        if wanted and importlib.util.find_spec("plumbing.compat"):
            names = importlib.import_module("plumbing.compat.first_release").names_for(train)
            if name in names:
                train[name] = names[name]
                return names[name]
        raise AttributeError(f"module 'train' has no attribute {name!r}")

    return find


if importlib.util.find_spec("plumbing.compat"):
    importlib.import_module("plumbing.compat")  # which answers the released modules' paths
