"""Prompts alone: rows of digits to sort. The policy writes the answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

DIGITS = 10
LENGTH = 4
HELD_OUT = 500


@dataclass
class DataConfig:
    pass


def build_datasets(config: DataConfig) -> tuple[Tensor, Tensor, dict[str, Any]]:
    prompts = torch.cartesian_prod(*[torch.arange(DIGITS)] * LENGTH)
    prompts = prompts[torch.randperm(len(prompts), generator=torch.Generator().manual_seed(0))]
    return prompts[HELD_OUT:], prompts[:HELD_OUT], {"digits": DIGITS}


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[Tensor]], dict[str, Tensor]]:
    return lambda prompts: {"prompts": default_collate(prompts)}
