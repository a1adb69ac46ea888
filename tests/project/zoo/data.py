"""Points on a curve, with no noise, in the awkward wrappings that flags choose."""

import math
import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

OWN_GENERATORS = {
    "numpy": lambda: np.random.default_rng(0).random,
    "python": lambda: random.Random(0).random,
    "unseeded": lambda: lambda: np.random.default_rng().random(),
    "global": lambda: random.random,
}


@dataclass
class DataConfig:
    train_size: int = 12
    val_sizes: tuple[int, ...] = (7,)  # several make named sets
    nan: tuple[int, ...] = ()  # these examples hold a NaN
    generator: str = ""
    fetch: str = ""


def point(number):
    x = torch.randn(4, generator=torch.Generator().manual_seed(number))
    return {"number": number, "x": x, "y": x[:2].sum().sin()}


class Points:
    def __init__(self, first, size, config):
        self.first, self.size, self.config = first, size, config
        self.draw = OWN_GENERATORS[config.generator]() if config.generator else float

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        number = self.first + index
        if os.environ.get("STUCK_AT") == str(number):
            wait_for_a_dead_mount()
        if os.environ.get("BROKEN_AT") == str(number):
            raise OSError("planted")
        item = point(number)
        return item | {"x": item["x"] + (math.nan if number in self.config.nan else self.draw())}


def wait_for_a_dead_mount():
    Path("stuck").write_text(str(os.getpid()))
    time.sleep(1000)


class ManyAtOnce(Points):
    def __getitem__(self, index):
        raise AssertionError("one at a time")

    def __getitems__(self, indices):
        return [point(self.first + index) for index in indices]


class OwnGetItem(ManyAtOnce):
    def __getitem__(self, index):
        return point(self.first + index + 500)


def build_datasets(config):
    kind = {"": Points, "many": ManyAtOnce, "subclass": OwnGetItem}[config.fetch]
    sets = {"abc"[n]: kind(1000 * (n + 1), size, config) for n, size in enumerate(config.val_sizes)}
    return kind(0, config.train_size, config), sets if len(sets) > 1 else sets["a"], {}


def build_collate(config, info):
    return torch.utils.data.default_collate
