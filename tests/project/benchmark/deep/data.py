from dataclasses import dataclass

import torch
from torch.utils.data import TensorDataset, default_collate


@dataclass
class DataConfig:
    pass


def build_datasets(config):
    return TensorDataset(torch.randn(1024, 16)), TensorDataset(torch.randn(32, 16)), {}


def build_collate(config, info):
    return default_collate
