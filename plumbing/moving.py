"""Moves nested tensors between the host and the device."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plumbing.tensors import is_dense, map_leaves


def move(batch: Any, device: str, pin: bool = True) -> Any:
    """To the device. Only from pinned memory can a copy be made without waiting, and mps has none."""

    def move_leaf(leaf: Any) -> Any:
        if pin and device != "mps" and can_go_without_waiting(leaf):
            return map_leaves(pinned, leaf).to(device, non_blocking=True)
        return leaf.to(device) if moves_itself(leaf) else leaf

    return batch if device == "cpu" else map_leaves(move_leaf, batch, is_leaf=moves_itself)


def moves_itself(value: Any) -> bool:
    """As a PackedSequence does, a part of which must stay on the CPU. A field that is named `to` is no method."""
    return callable(getattr(type(value), "to", None))


def can_go_without_waiting(value: Any) -> bool:
    """A plain tensor can, and so can a mapping whose .to takes that option, as a tokenizer's output is."""
    if isinstance(value, Mapping) and moves_itself(value):
        options = inspect.getfullargspec(value.to)  # type: ignore[attr-defined]
        return bool(options.varkw) or "non_blocking" in options.args + options.kwonlyargs
    return is_dense(value) and value.is_cpu


def pinned(value: Any) -> Any:
    """pin_memory() would pin all that a slice spans."""
    return torch.empty_like(value, pin_memory=True).copy_(value) if is_dense(value) and value.is_cpu else value


def to_host(value: Any) -> Any:
    """For other ranks: a pickled tensor would open a context on its sender's device."""
    return map_leaves(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, value)
