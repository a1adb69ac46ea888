"""A few numbers by which two ranks, or two jobs, can tell whether they have the same examples."""

import itertools
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plumbing.data.sources import Source
from plumbing.tensors import leaves


def fingerprint(source: Source) -> list[Tensor | None]:
    """For each part of an example, its sums in a few of them. None for a part that varies, as we do not seed it."""

    def add_up(leaf: Any) -> float:
        leaf = list(leaf.encode(errors="replace")) if isinstance(leaf, str) else leaf
        with suppress(TypeError, ValueError, RuntimeError):  # what holds no numbers counts as 0
            values = torch.as_tensor(leaf, device="cpu").flatten().double().nan_to_num(0.0, 0.0, 0.0).numpy()
            sizes = np.maximum(values, -2 * values)  # nothing cancels, so rounding stays small beside the sum
            return float((sizes * (1.5 + np.cos(np.arange(len(sizes))))).sum())
        return 0.0

    def parts_in(examples: list[Any]) -> list[Any]:
        return list(itertools.zip_longest(*(map(add_up, leaves(example)) for example in examples), fillvalue=0.0))

    with suppress(Exception):  # an empty set, or a collate that cannot take one example; training shows any other
        readings = map(parts_in, source.look([32] * 4, spread=True))
        return [torch.tensor(part[0]) if len(set(part)) == 1 else None for part in zip(*readings, strict=False)]
    return []
