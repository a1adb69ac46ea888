"""The data that the release's results were recorded on. Any change to what it yields voids them."""

import random
from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class DataConfig:
    train_size: int = 30
    val_name: str = ""


class Points:
    def __init__(self, first, size):
        self.first, self.size = first, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        number = self.first + index
        x = torch.rand(4, generator=torch.Generator().manual_seed(number))
        noise = torch.rand(()) + random.random() + np.random.rand()
        return {"x": x + 0.1 * noise, "y": (3 * x[:2].sum()).sin(), "count": 1 + number % 5}


def build_datasets(config):
    val = Points(1000, 7)
    return Points(0, config.train_size), {config.val_name: val} if config.val_name else val, {}


def build_collate(config, info):
    return torch.utils.data.default_collate
