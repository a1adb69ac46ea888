"""Indexed datasets that have set_epoch or set_step, which are called in whichever process reads the examples."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from plumbing.data.indexed import fetch, parts_of
from plumbing.messages import fail
from plumbing.seeds import EPOCH, seed_all


def with_hooks(datasets: dict[str, Any], seed: int) -> dict[str, Any]:
    """Takes each split's dataset. If any has a hook, also inside torch's wrappers, it returns a stand-in for each."""
    parts = {split: parts_of(dataset) for split, dataset in datasets.items()}
    if not any(with_method(inner, "set_epoch") or with_method(inner, "set_step") for inner in parts.values()):
        return datasets
    stepped = {id(dataset) for dataset in with_method(parts.get("train", []), "set_step")}
    for split, inner in parts.items():
        if split != "train" and stepped & set(map(id, inner)):
            fail(f"the {split} set shares a dataset that has set_step with training; give it its own")
    told: dict[int, int] = {}
    return {split: Hooked(inner, seed, told) for split, inner in parts.items()}


def with_method(datasets: list[Any], name: str) -> list[Any]:
    """A wrapper that has the method is left to pass the call on."""
    if datasets and hasattr(datasets[0], name):
        return datasets[:1]
    return [dataset for dataset in datasets if hasattr(dataset, name)]


class Hooked:
    def __init__(self, datasets: list[Any], seed: int, told: dict[int, int]) -> None:
        self.dataset = datasets[0]
        self.with_epoch = with_method(datasets, "set_epoch")
        self.with_step = with_method(datasets, "set_step")
        self.seed = seed
        self.told = told  # each dataset's epoch, by its id; the splits may share a dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch_at(self, indices: Sequence[int], position: int | None = None, step: int = 0) -> list[Any]:
        """`position` counts the training examples before these. Without it, they are read as in epoch 0."""
        if position is None:
            self.set_epoch([dataset for dataset in self.with_epoch if id(dataset) in self.told], 0)
            return fetch(self.dataset, indices)
        length = len(self)
        for dataset in self.with_step:
            dataset.set_step(step)
        items = []
        for epoch, pairs in itertools.groupby(enumerate(indices, position), lambda pair: pair[0] // length):
            self.set_epoch(self.with_epoch, epoch)
            if len(self) != length:
                fail("set_epoch or set_step has changed the training set's length; keep it fixed")
            items += fetch(self.dataset, [index for _, index in pairs])
        return items

    def set_epoch(self, datasets: list[Any], epoch: int) -> None:
        """All workers agree on what set_epoch draws, and the examples' own draws go on as if it had not."""
        for dataset in datasets:
            if self.told.get(id(dataset)) != epoch:
                self.told[id(dataset)] = epoch
                of_random, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
                seed_all(self.seed, epoch, EPOCH, "cpu")
                dataset.set_epoch(epoch)
                random.setstate(of_random)
                np.random.set_state(of_numpy)
                torch.set_rng_state(of_torch)
