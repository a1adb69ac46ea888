"""The network, loss, optimizer and samples: a class-conditional rectified-flow transformer.

A fork replaces this file. train.py uses ModelConfig, build_model, build_optimizer and save_sample.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from PIL import Image
from torch import Tensor, nn

TIME_FREQUENCIES = 16
SAMPLE_COLUMNS = 8
MOST_SAMPLE_ROWS = 100


@dataclass
class ModelConfig:
    width: int = 64  # channels in each token
    depth: int = 3  # transformer blocks
    heads: int = 4  # attention heads
    patch_size: int = 4  # pixels along the side of each token
    label_dropout: float = 0.1  # share of the examples trained without their class, for guidance
    guidance: float = 2.0  # how hard samples are pushed towards their class; 1: not at all
    sample_steps: int = 20  # Euler steps from noise to picture


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    """Attention and an MLP, steered by the time and class. It starts as the identity."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.steer = zero_linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 3 * width), nn.SiLU(), nn.Linear(3 * width, width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.steer(condition).chunk(6, dim=-1)
        q, k, v = rearrange(self.qkv(modulate(x, shift, scale)), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads)
        x = x + gate * self.project(rearrange(F.scaled_dot_product_attention(q, k, v), "b h n d -> b n (h d)"))
        return x + mlp_gate * self.mlp(modulate(x, mlp_shift, mlp_scale))


class FlowTransformer(nn.Module):
    """Learns the velocity along the straight line from noise (time 0) to an image (time 1)."""

    def __init__(self, config: ModelConfig, channels: int, image_size: int, classes: int) -> None:
        super().__init__()
        self.config, self.classes, self.shape = config, classes, (channels, image_size, image_size)
        self.side = image_size // config.patch_size
        width, pixels = config.width, channels * config.patch_size**2
        self.embed_patch = nn.Linear(pixels, width)
        self.position = nn.Parameter(torch.randn(self.side**2, width) * 0.2)
        self.embed_time = nn.Linear(2 * TIME_FREQUENCIES, width)
        self.embed_label = nn.Embedding(classes + 1, width)  # the last one stands for "any class"
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.blocks = nn.ModuleList(Block(width, config.heads) for _ in range(config.depth))
        self.steer = zero_linear(width, 2 * width)
        self.to_patch = zero_linear(width, pixels)

    def velocity(self, images: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        patch = self.config.patch_size
        angles = time[:, None] * torch.logspace(0, 2, TIME_FREQUENCIES, device=time.device)
        waves = torch.cat([angles.sin(), angles.cos()], dim=-1)
        condition = self.mix(self.embed_time(waves) + self.embed_label(labels))[:, None]
        x = self.embed_patch(rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=patch, q=patch)) + self.position
        for block in self.blocks:
            x = block(x, condition)
        x = self.to_patch(modulate(x, *self.steer(condition).chunk(2, dim=-1)))
        return rearrange(x, "b (h w) (c p q) -> b c (h p) (w q)", h=self.side, p=patch, q=patch)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images, labels = batch["image"], batch["label"]
        if self.training:
            dropped = torch.rand(len(labels), device=labels.device) < self.config.label_dropout
            labels = labels.masked_fill(dropped, self.classes)
        time = torch.randn(len(images), device=images.device).sigmoid()  # mostly the hard middle of the path
        noise = torch.randn_like(images)
        noisy = noise.lerp(images, rearrange(time, "b -> b 1 1 1"))
        return {"loss": F.mse_loss(self.velocity(noisy, time, labels), images - noise)}

    def sample(self, labels: Tensor) -> Tensor:
        images, steps = torch.randn(len(labels), *self.shape, device=labels.device), self.config.sample_steps
        guidance = self.config.guidance if self.config.label_dropout else 1.0
        for step in range(steps):
            time = torch.full((len(labels),), step / steps, device=labels.device)
            with_class = self.velocity(images, time, labels)
            without = self.velocity(images, time, torch.full_like(labels, self.classes))
            images = images + without.lerp(with_class, guidance) / steps
        return images


def build_model(config: ModelConfig, info: dict[str, Any]) -> FlowTransformer:
    for name in ("width", "depth", "heads", "patch_size", "sample_steps"):
        if getattr(config, name) < 1:
            raise SystemExit(f"error: --{name.replace('_', '-')} must be at least 1")
    if not 0 <= config.label_dropout <= 1:
        raise SystemExit("error: --label-dropout must be between 0 and 1")
    if config.width % config.heads:
        raise SystemExit(f"error: --width {config.width} must be a multiple of --heads {config.heads}")
    if (size := info["image_size"]) % config.patch_size:
        raise SystemExit(f"error: --image-size {size} must be a multiple of --patch-size {config.patch_size}")
    return FlowTransformer(config, info["channels"], size, len(info["classes"]))


def build_optimizer(model: nn.Module, config: ModelConfig, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.99), fused=True)


def save_sample(model: Any, batch: dict[str, Tensor], stem: Path) -> Path:
    """A PNG grid with a row for each class."""
    classes = torch.arange(min(model.classes, MOST_SAMPLE_ROWS), device=batch["label"].device)
    rows = torch.stack([model.sample(repeat(label, "-> n", n=SAMPLE_COLUMNS)) for label in classes])
    pixels = ((F.pad(rows, (1, 1, 1, 1)) + 1) * 127.5).round().clamp(0, 255).byte()
    grid = rearrange(pixels, "row column c h w -> (row h) (column w) c").squeeze(-1)
    Image.fromarray(grid.cpu().numpy()).save(path := stem.with_suffix(".png"))
    return path
