"""Random tokens. With TINY set, they and the models that read them are small enough for a CPU."""

import os
from dataclasses import dataclass

import torch
from torch.utils.data import default_collate

VOCABULARY, LENGTH = (64, 8) if os.environ.get("TINY") else (50304, 1024)


@dataclass
class DataConfig:
    pass


def build_datasets(config):
    return list(torch.randint(VOCABULARY, (8192, LENGTH + 1))), [], {"vocabulary": VOCABULARY, "length": LENGTH}


def build_collate(config, info):
    return default_collate
