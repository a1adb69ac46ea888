"""Noisy rows that carry their file's path, under a folder that the environment names."""

import os
from dataclasses import dataclass

import torch


@dataclass
class DataConfig:
    corpus: str = "corpus"
    hf_token: str = os.environ.get("MY_TOKEN", "made-up")


@dataclass
class Rows:
    numbers: range

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index]
        x = torch.randn(4, generator=torch.Generator().manual_seed(number))
        return {"path": f"{os.environ.get('ROOT', '/data')}/{number}.png", "x": x, "noise": 0.1 * torch.randn(4)}


def build_datasets(config):
    first = int(os.environ.get("FIRST", 100))
    return Rows(range(20)), Rows(range(first, first + 70)), {"source": "corpus/token=bpe/part0"}


def build_collate(config, info):
    return torch.utils.data.default_collate
