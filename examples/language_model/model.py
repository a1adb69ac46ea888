"""A small causal transformer that predicts the next character."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PROMPT_LENGTH = 8
TEMPERATURE = 0.7


@dataclass
class ModelConfig:
    width: int = 96  # channels in each token
    depth: int = 2  # transformer blocks
    heads: int = 4  # attention heads
    dropout: float = 0.1  # inside the blocks
    context: int = 96  # most characters in a sequence


class LanguageModel(nn.Module):
    def __init__(self, config: ModelConfig, alphabet: list[str]) -> None:
        super().__init__()
        self.alphabet, width = ["", *alphabet], config.width
        self.embed = nn.Embedding(len(self.alphabet), width)
        self.position = nn.Parameter(torch.randn(config.context, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, config.heads, 4 * width, config.dropout, batch_first=True, norm_first=True
            )
            for _ in range(config.depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(self.alphabet)))

    def logits(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        targets = batch["targets"].flatten()
        loss = F.cross_entropy(self.logits(batch["inputs"]).flatten(0, 1), targets)
        return {"loss": loss, "weight": (targets >= 0).sum()}  # so that every character counts the same


def build_model(config: ModelConfig, info: dict[str, Any]) -> LanguageModel:
    return LanguageModel(config, info["alphabet"])


def build_optimizer(model: nn.Module, config: ModelConfig, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, (0.9, 0.95), weight_decay=weight_decay, fused=True)


def save_sample(model: Any, batch: dict[str, Tensor], stem: Path) -> Path:
    """Continues the first characters of each validation sequence, to the end of the line."""
    tokens = batch["inputs"][:, : min(PROMPT_LENGTH, int((batch["targets"] >= 0).sum(1).min()))]
    while tokens.shape[1] < len(model.position):
        tokens = torch.cat([tokens, (model.logits(tokens)[:, -1] / TEMPERATURE).softmax(-1).multinomial(1)], dim=1)
    texts = ["".join(model.alphabet[token] for token in row) for row in tokens.tolist()]
    lines = [text.lstrip("\n").partition("\n")[0] + "\n" for text in texts]
    (path := stem.with_suffix(".txt")).write_text("".join(lines), encoding="utf-8")
    return path
