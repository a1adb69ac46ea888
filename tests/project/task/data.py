"""The loop tests' data: sequences of unequal length, some empty, with noise from all three generators."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

LONGEST = 6


@dataclass
class DataConfig:
    train_size: int = 50
    val_size: int = 17
    augment: float = 0.1
    flaw: str = ""


@dataclass
class Sequences:
    size: int
    first: int
    augment: float

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        number = self.first + index
        inputs = torch.randn(LONGEST, 4, generator=torch.Generator().manual_seed(number))
        targets = inputs[:, :3].argmax(1).masked_fill(torch.arange(LONGEST) >= number % (LONGEST + 1), -100)
        draws = torch.tensor([*torch.rand(1).tolist(), random.random(), np.random.rand()])
        return {"number": number, "pair": (inputs + self.augment * draws.sum(), targets), "draws": draws}


def build_datasets(config):
    train = Sequences(config.train_size + int(os.environ.get("EXTRA_EXAMPLES", 0)), 0, config.augment)
    info = {"classes": 3, "path": Path()} if config.flaw == "info" else {"classes": 3}
    return object() if config.flaw == "no_length" else train, Sequences(config.val_size, 1000, config.augment), info


def build_collate(config, info):
    return lambda items: torch.utils.data.default_collate(items)
