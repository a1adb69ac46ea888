"""The data that these runs were recorded on. Any change to what it yields voids them."""

import random
from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class DataConfig:
    stream: bool = False  # the training set is a stream of three shards


def example(number):
    x = torch.rand(4, generator=torch.Generator().manual_seed(number))
    noise = torch.rand(()) + random.random() + np.random.rand()  # so that all three seeds matter
    return {"x": x + 0.1 * noise, "y": (3 * x[:2].sum()).sin(), "tokens": 200 * (1 + number % 5)}


@dataclass
class Points:
    numbers: range

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return example(self.numbers[index])


@dataclass
class Stream(torch.utils.data.IterableDataset):
    numbers: range
    num_shards = 3

    def shard(self, num_shards, index):
        return Stream(self.numbers[index::num_shards])

    def __iter__(self):
        return map(example, self.numbers)


def build_datasets(config):
    train = Stream(range(63)) if config.stream else Points(range(30))
    return train, Points(range(1000, 1007)), {"features": 4}


def build_collate(config, info):
    return torch.utils.data.default_collate
