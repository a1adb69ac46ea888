"""Predicts each frame of a clip from the two before it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from PIL import Image
from torch import Tensor, nn


@dataclass
class ModelConfig:
    width: int = 24  # channels in the hidden layers
    input_noise: float = 0.03  # added while training, so that the model can follow its own imperfect frames


class NextFrame(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_noise, width = config.input_noise, config.width
        hidden = [layer for _ in range(2) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.SiLU())]
        self.layers = nn.Sequential(
            nn.Conv2d(6, width, 5, padding=2), nn.SiLU(), *hidden, nn.Conv2d(width, 3, 3, padding=1)
        )

    def predict(self, older: Tensor, newer: Tensor) -> Tensor:
        return newer + self.layers(torch.cat([newer, newer - older], dim=1))

    def forward(self, clips: Tensor) -> dict[str, Tensor]:
        seen = clips + self.input_noise * torch.randn_like(clips) if self.training else clips
        older, newer, target = (part.flatten(0, 1) for part in (seen[:, :-2], seen[:, 1:-1], clips[:, 2:]))
        return {
            "loss": F.mse_loss(self.predict(older, newer), target),
            "standing_still_loss": F.mse_loss(newer, target),
        }


def build_model(config: ModelConfig, info: dict[str, Any]) -> NextFrame:
    return NextFrame(config)


def build_optimizer(model: nn.Module, config: ModelConfig, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True)


def save_sample(model: Any, clips: Tensor, stem: Path) -> Path:
    """A GIF: the real clips above, and below them what the model makes of their first two frames."""
    frames = [clips[:, 0], clips[:, 1]]
    while len(frames) < clips.shape[1]:
        frames.append(model.predict(*frames[-2:]).clamp(0, 1))
    both = F.pad(torch.stack([clips, torch.stack(frames, dim=1)]), (1, 1, 1, 1), value=0.5)
    film = repeat(rearrange(both, "row b t c h w -> t (row h) (b w) c"), "t h w c -> t (h 3) (w 3) c")
    first, *rest = (Image.fromarray(frame) for frame in (film * 255).byte().cpu().numpy())
    first.save(path := stem.with_suffix(".gif"), save_all=True, append_images=rest, duration=120, loop=0)
    return path
