"""Short clips of a disc or a square that moves in a straight line and bounces off the edges."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch.utils.data import default_collate


@dataclass
class DataConfig:
    frames: int = 12  # frames in a clip
    image_size: int = 24  # pixels along the side of a frame


@dataclass
class Clips:
    config: DataConfig
    seeds: range

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> torch.Tensor:
        """Shaped (frames, 3, side, side), from 0 to 1."""
        size, radius = self.config.image_size, self.config.image_size / 7
        start, speed, colour = torch.rand(3, 3, generator=torch.Generator().manual_seed(self.seeds[index]))
        travelled = start[:2] + 0.2 * (speed[:2] - 0.5) * torch.arange(self.config.frames)[:, None]
        centres = radius + (size - 1 - 2 * radius) * (travelled % 2 - 1).abs()
        offsets = torch.cartesian_prod(*[torch.arange(size)] * 2) - centres[:, None]
        distance = offsets.norm(p=2 if index % 2 else torch.inf, dim=-1)
        shape = rearrange((radius + 0.5 - distance).clamp(0, 1), "t (h w) -> t 1 h w", h=size)
        return shape * rearrange(colour / colour.max(), "c -> c 1 1")


def build_datasets(config: DataConfig) -> tuple[Clips, Clips, dict[str, Any]]:
    if config.frames < 3 or config.image_size < 8:
        raise SystemExit("error: --frames must be at least 3, and --image-size at least 8")
    return Clips(config, range(100_000)), Clips(config, range(100_000, 100_064)), {}


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    return default_collate
