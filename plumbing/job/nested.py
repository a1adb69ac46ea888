"""Work on the tensors inside a batch or a state, however they are nested."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the containers, in their own types, with `fn` of everything else in them."""
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, Mapping):
        items = {key: map_leaves(fn, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if isinstance(value, (list, tuple)):
        make = getattr(value, "_make", type(value))  # a namedtuple's constructor takes no iterable
        return make([map_leaves(fn, item) for item in value])
    if names := field_names(value):
        value = copy.copy(value)
        for name in names:
            object.__setattr__(value, name, map_leaves(fn, getattr(value, name)))  # it may be frozen
        return value
    return fn(value)


def field_names(value: Any) -> list[str]:
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return []


def leaves(value: Any) -> list[Any]:
    """What map_leaves would visit, in the same order."""
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif isinstance(value, (list, tuple)):
        parts = list(value)
    elif names := field_names(value):
        parts = [getattr(value, name) for name in names]
    else:
        return [value]
    return [leaf for part in parts for leaf in leaves(part)]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def move(batch: Any, device: torch.device) -> Any:
    """To the device, without waiting. An object with a `to` of its own is left to it."""

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and can_pin_for(device):
            leaf = pinned(leaf)  # from ordinary memory, the copy would wait for the device
        return leaf.to(device, non_blocking=True) if hasattr(leaf, "to") else leaf

    has_own_way = hasattr(batch, "to") and not isinstance(batch, Mapping)
    return move_leaf(batch) if has_own_way else map_leaves(move_leaf, batch)


def on_host(value: Any, clone: bool = False) -> Any:
    return map_leaves(lambda leaf: leaf.to("cpu", copy=clone) if isinstance(leaf, Tensor) else leaf, value)


def is_dense(tensor: Tensor) -> bool:
    """An ordinary block of numbers: not sparse, quantized, sharded or of another special class."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def can_pin_for(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta", "mps")  # mps shares the host's memory


def pinned(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
    if not leaf.is_cpu or not is_dense(leaf):
        return leaf
    return (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory()  # an expanded tensor cannot be written


def is_sharded(tensor: Any) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor, sharing its memory. Any other tensor is whole already."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def memory_of(tensor: Tensor) -> Any:
    """The same for two names of one tensor, as tied weights are."""
    if not is_dense(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def is_finite(tensor: Tensor) -> bool:
    """Of this rank's part. A finite sum settles it, many times faster than a look at each value."""
    tensor = local(tensor).detach()
    if not is_dense(tensor) or tensor.itemsize == 1:  # torch can do little with these
        return True
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def checksum(value: Any) -> int:
    """Like fingerprint, but it adds up each tensor's bits where they lie. Sharded tensors are left out."""

    def add_up(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if not is_dense(leaf):
            return None
        kind = {1: torch.int8, 2: torch.int16}.get(leaf.itemsize, torch.int32)
        return leaf.numel(), int(leaf.detach().flatten().contiguous().view(kind).sum(dtype=kind))

    return fingerprint([add_up(leaf) for leaf in leaves(value)])


def fingerprint(value: Any) -> int:
    """A checksum of the content, the same in every process. Objects of unknown kinds count by their type alone."""
    crc = 0
    for leaf in leaves(value):
        crc = zlib.crc32(content_of(leaf), crc)
    return crc


def content_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and is_dense(leaf):
        return leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(leaf, bytes):
        return leaf
    if isinstance(leaf, (str, int, float, np.generic)):
        return repr(leaf).encode()
    if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        return repr(fingerprint(leaf.tolist())).encode()
    return leaf.tobytes() if hasattr(leaf, "tobytes") else type(leaf).__name__.encode()
