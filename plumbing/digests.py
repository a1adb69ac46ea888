"""Enough to know an example or a weight again in another job. Checkpoints hold these numbers, so they cannot change."""

import dataclasses
import re
import zlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

ADDRESSES = ("__url__", "__local_path__")  # WebDataset's; a folder that has moved holds the same data


def digest(item: Any, may_move: bool = False) -> int:
    """With `may_move`, a path counts without its folder."""
    if isinstance(item, str):
        return zlib.crc32((without_folder(item) if may_move else item).encode(errors="replace"))
    if not isinstance(item, (Mapping, list, tuple)):
        return zlib.crc32(content_of(item))
    return zlib.crc32(b"".join(digest(field, may_move).to_bytes(4) for field in fields_of(item)))


def without_folder(value: Any) -> Any:
    """Other text stays whole, although it may end in </s>."""
    if not isinstance(value, str):
        return value
    name = value.rpartition("/")[2]
    is_path = re.search(r"\.\w+$", name) or not re.search(r"[\s<>]", value)
    return name if is_path else value


def fields_of(item: Any) -> list[Any]:
    """Of a long list, only a few."""
    if isinstance(item, Mapping):
        return [value for key, value in item.items() if key not in ADDRESSES]
    if isinstance(item, (list, tuple)):
        return [len(item), *item[:: len(item) // 8 + 1]]
    if isinstance(item, SimpleNamespace):
        return list(vars(item).values())
    if dataclasses.is_dataclass(item):
        return [getattr(item, field.name) for field in dataclasses.fields(item) if hasattr(item, field.name)]
    return [item]


def content_of(value: Any) -> bytes:
    """An object of an unknown kind counts by its type alone."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, (str, int, float, np.generic)):
        return repr(value).encode()
    if type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_quantized or value.is_nested):
        return value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return content_of(zlib.crc32(content_of(value.tolist())))
    if isinstance(value, (Mapping, list, tuple)):
        return b"".join(map(content_of, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
        return content_of(fields_of(value))
    return value.tobytes() if hasattr(value, "tobytes") else type(value).__name__.encode()
