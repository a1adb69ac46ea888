"""Examples that hold something for a model of any kind."""

from dataclasses import dataclass

import torch


@dataclass
class DataConfig:
    pass


def example(number):
    generator = torch.Generator().manual_seed(number)
    tokens, image = torch.randint(3, 16, (6,), generator=generator), torch.randn(3, 32, 32, generator=generator)
    return {"tokens": tokens, "image": image, "label": number % 2}


def build_datasets(config):
    return [example(number) for number in range(20)], [example(number) for number in range(100, 108)], {}


def build_collate(config, info):
    return torch.utils.data.default_collate
