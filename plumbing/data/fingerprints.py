"""A few numbers by which two ranks, or two jobs, can tell whether they have the same examples."""

import itertools
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plumbing.data.sources import Source
from plumbing.digests import without_folder
from plumbing.records import is_same
from plumbing.tensors import leaves

READINGS = 4  # in which a part must stay the same, or it has randomness that we do not seed


def fingerprint(source: Source) -> list[Tensor | None]:
    """For each part of an example, its sums in a few of them. None for a part that varies."""
    with suppress(Exception):  # an empty set, or a collate that cannot take one example; training shows any other
        readings = map(parts_in, source.probe(READINGS))
        return [steady(part) for part in zip(*readings, strict=False)]
    return []


def parts_in(examples: list[Any]) -> list[tuple[float, ...]]:
    """A folder may move, so of a path only the end counts.

    Older checkpoints have sums of whole paths. Those places stay empty, and all the parts follow once more.
    """
    parts = list(itertools.zip_longest(*map(leaves, examples), fillvalue=0.0))
    have_paths = [any(isinstance(leaf, str) and without_folder(leaf) != leaf for leaf in part) for part in parts]
    sums = [tuple(add_up(without_folder(leaf)) for leaf in part) for part in parts]
    return [() if has_paths else part for part, has_paths in zip(sums, have_paths, strict=True)] + sums


def steady(readings: tuple[tuple[float, ...], ...]) -> Tensor | None:
    return torch.tensor(readings[0]) if readings[0] and len(set(readings)) == 1 else None


def add_up(leaf: Any) -> float:
    leaf = list(leaf.encode(errors="replace")) if isinstance(leaf, str) else leaf
    with suppress(TypeError, ValueError, RuntimeError):  # what holds no numbers counts as 0
        values = torch.as_tensor(leaf, device="cpu").flatten().double().nan_to_num(0.0, 0.0, 0.0).numpy()
        sizes = np.maximum(values, -2 * values)  # nothing cancels, so rounding stays small beside the sum
        return float((sizes * (1.5 + np.cos(np.arange(len(sizes))))).sum())
    return 0.0


class Fingerprint(NamedTuple):
    parts: list[Any]

    def matches(self, other: "Fingerprint") -> bool:
        """As far as both go: with larger micro-batches, fewer examples are read."""
        known = [pair for pair in zip(self.parts, other.parts, strict=False) if not any(part is None for part in pair)]
        return all(is_same(mine[: len(theirs)], theirs[: len(mine)]) for mine, theirs in known)
