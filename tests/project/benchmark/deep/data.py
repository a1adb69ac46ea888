from dataclasses import dataclass

import torch
from torch.utils.data import default_collate


@dataclass
class DataConfig:
    examples: int = 1024


@dataclass
class Noise:
    size: int

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return (torch.randn(16),)


def build_datasets(config):
    return Noise(config.examples), Noise(32), {}


def build_collate(config, info):
    return default_collate
