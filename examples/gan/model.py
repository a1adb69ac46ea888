"""A class-conditional GAN. The model is the generator; train.patch adds the critic to the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor, nn

NOISE, SAMPLE_COLUMNS = 32, 8


@dataclass
class ModelConfig:
    width: int = 24  # channels in the layers nearest to the pixels


class Generator(nn.Module):
    judge: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, width: int, channels: int, size: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(classes, NOISE)
        self.layers = nn.Sequential(
            nn.Linear(2 * NOISE, 2 * width * (size // 4) ** 2),
            nn.Unflatten(1, (2 * width, size // 4, size // 4)),
            *(nn.GroupNorm(1, 2 * width), nn.ReLU(), nn.ConvTranspose2d(2 * width, width, 4, 2, 1)),
            *(nn.GroupNorm(1, width), nn.ReLU(), nn.ConvTranspose2d(width, channels, 4, 2, 1)),
            nn.Tanh(),
        )

    def generate(self, labels: Tensor) -> Tensor:
        return self.layers(torch.cat([torch.randn(len(labels), NOISE, device=labels.device), self.embed(labels)], 1))

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": F.softplus(-self.judge(self.generate(batch["label"]), batch["label"])).mean()}


class Critic(nn.Module):
    generate: Callable[[Tensor], Tensor]

    def __init__(self, width: int, channels: int, size: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2), nn.Flatten()),
            *(nn.Linear(2 * width * (size // 4) ** 2, 4 * width), nn.LeakyReLU(0.2)),
            nn.Linear(4 * width, classes),
        )

    def score(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.layers(images).gather(1, labels[:, None])

    def judge(self, images: Tensor, labels: Tensor) -> Tensor:
        """A score whose gradient reaches the images alone."""
        scores = torch.func.functional_call(self.layers, self.layers.state_dict(), images)
        return scores.gather(1, labels[:, None])

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with torch.no_grad():
            fakes = self.generate(batch["label"])
        real, fake = self.score(batch["image"], batch["label"]), self.score(fakes, batch["label"])
        return {"loss": (F.softplus(-real) + F.softplus(fake)).mean()}


def build_model(config: ModelConfig, info: dict[str, Any]) -> Generator:
    if info["image_size"] % 4:
        raise SystemExit("error: --image-size must be a multiple of 4")
    return Generator(config.width, info["channels"], info["image_size"], len(info["classes"]))


def build_critic(config: ModelConfig, info: dict[str, Any], generator: Any) -> Critic:
    """Each gets a method of the other. A module would become part of its state."""
    critic = Critic(config.width, info["channels"], info["image_size"], len(info["classes"]))
    critic.generate, generator.judge = generator.generate, critic.judge
    return critic


def build_optimizer(model: nn.Module, config: ModelConfig, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, (0.5, 0.99), weight_decay=weight_decay, fused=True)


def save_sample(model: Any, batch: dict[str, Tensor], stem: Path) -> Path:
    labels = torch.arange(model.embed.num_embeddings, device=batch["label"].device).repeat_interleave(SAMPLE_COLUMNS)
    grid = rearrange(model.generate(labels), "(row n) c h w -> (row h) (n w) c", n=SAMPLE_COLUMNS).squeeze(-1)
    Image.fromarray(((grid + 1) * 127.5).byte().cpu().numpy()).save(path := stem.with_suffix(".png"))
    return path
