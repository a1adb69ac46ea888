"""Plain values, as records, settings and checkpoints hold them."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

import torch

from log_utils import Record
from plumbing.tensors import is_dense

ARRAY = "an array: "  # before a key, it notes that some micro-batch had several values for that key


def plain(value: Any) -> Any:
    """What JSON and a checkpoint can hold, in a spelling that `convert` reads."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(map(plain, value), key=repr)  # their own order differs between processes
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if hasattr(value, "__qualname__"):  # a function or a class, whose text would hold its address
        return f"{value.__module__}.{value.__qualname__}"
    return plain(value.tolist()) if hasattr(value, "tolist") else json.loads(json.dumps(value, default=str))


def is_same(one: Any, other: Any) -> bool:
    """Tensors of floats may differ by another machine's rounding. NaN equals NaN."""
    if is_dense(one) and is_dense(other) and one.is_floating_point() and one.shape == other.shape:
        return torch.allclose(one.cpu().double(), other.cpu().double(), rtol=1e-5, equal_nan=True)
    one, other = plain(one), plain(other)
    return one == other or json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def is_validated(record: Record) -> bool:
    return "val/loss" in record or "perf/eval_seconds" in record


def drop_arrays(record: Record) -> Record:
    """A value for each example is no metric, although in a micro-batch of one example it passes for one."""
    return {key: value for key, value in record.items() if not key.startswith(ARRAY) and ARRAY + key not in record}
