from dataclasses import dataclass

import torch
from torch.utils.data import default_collate


@dataclass
class DataConfig:
    pass


def build_datasets(config):
    return list(zip(torch.randn(16384, 128), torch.randn(16384, 128), strict=True)), [], {}


def build_collate(config, info):
    return default_collate
