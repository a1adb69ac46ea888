"""The data that this run was recorded on. Any change to what it yields voids it."""

import random
from dataclasses import dataclass

import numpy as np
import torch

LONGEST = 6


@dataclass
class DataConfig:
    train_size: int = 50
    val_size: int = 17
    augment: float = 0.1
    flaw: str = ""  # not read, but the run's settings name it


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
    train = Sequences(config.train_size, 0, config.augment)
    return train, Sequences(config.val_size, 1000, config.augment), {"classes": 3}


def build_collate(config, info):
    return torch.utils.data.default_collate
