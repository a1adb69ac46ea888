"""Reads what a model returns: its loss, its weight, and whatever else can be logged."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from log_utils import Record, Statistic
from plumbing.job.console import fail, say
from plumbing.job.scope import Scope


def read_output(output: Any, default_weight: int) -> tuple[Tensor, Any, Record]:
    """The third result has the loss, and every other entry that is one number or a statistic."""
    if not isinstance(output, Mapping) or not isinstance(output.get("loss"), Tensor):
        fail('the model must return a dict with the key "loss", a tensor; change its forward()')
    loss = output["loss"]
    if loss.numel() != 1:
        fail(f'the model\'s "loss" has the shape {tuple(loss.shape)}, but must be one number; return loss.mean()')
    scope = Scope.current
    scope.lacks_weight = "weight" not in output
    if len(output) == 1:
        return loss, default_weight, {"loss": as_scalar(loss)}
    weight = output.get("weight", default_weight)
    if not is_one_number(weight):
        fail('the model\'s "weight" must be one number, the count of things that "loss" is the mean of')
    if isinstance(weight, Tensor):
        weight = as_scalar(weight.detach())
    elif not isinstance(weight, int):
        weight = np.asarray(weight).item()

    entries = {name: value for name, value in output.items() if name != "weight" and name not in scope.unlogged_outputs}
    loggable = {name: as_scalar(value) for name, value in entries.items() if is_loggable(value)}
    if len(loggable) < len(entries):
        pass_over({name: value for name, value in entries.items() if name not in loggable})
    return loss, weight, loggable


def is_one_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    if isinstance(value, (np.ndarray, np.generic)):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)


def is_loggable(value: Any) -> bool:
    return isinstance(value, Statistic) or is_one_number(value)


def as_scalar(value: Any) -> Any:
    return value.reshape(()) if getattr(value, "ndim", 0) else value


def pass_over(entries: Record) -> None:
    """For good, or logits would be logged whenever a micro-batch has one example. None may be a number next time."""
    scope = Scope.current
    scope.unlogged_outputs.update(name for name, value in entries.items() if value is not None)
    new = [name for name in entries if name not in scope.said]
    scope.said.update(new)
    if new:
        say(f"not logged, as they are neither one number nor a statistic: the model's {', '.join(map(str, new))}")
