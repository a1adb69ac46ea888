"""A small GPT. It attends across the documents that share a sequence, as GPT-2 does."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from transformers import AutoTokenizer

from log_utils import Sum

PROMPT_LENGTH = 4
LONGEST_SAMPLE = 128
TEMPERATURE = 0.7


@dataclass
class ModelConfig:
    width: int = 64  # channels in each token
    depth: int = 2  # transformer blocks
    heads: int = 4  # attention heads
    tokenizer: str = "openai-community/gpt2"  # a name on the Hugging Face Hub, or a folder
    context: int = 64  # tokens in a sequence


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(x), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(rearrange(attended, "b h n d -> b n (h d)"))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, vocabulary: int) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(config.tokenizer), trust_remote_code=False)
        self.embed = nn.Embedding(vocabulary, config.width)  # also the output layer
        self.position = nn.Parameter(0.02 * torch.randn(config.context, config.width))
        self.blocks = nn.Sequential(*(Block(config.width, config.heads) for _ in range(config.depth)))
        self.norm = nn.LayerNorm(config.width)
        for module in self.modules():
            if isinstance(module, (nn.Embedding, nn.Linear)):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def features(self, tokens: Tensor) -> Tensor:
        return self.norm(self.blocks(self.embed(tokens) + self.position[: tokens.shape[1]]))

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        logits = F.linear(self.features(batch["inputs"]), self.embed.weight)
        targets = batch["targets"].flatten()
        count = (targets >= 0).sum()  # without the padding at a shard's end
        return {"loss": F.cross_entropy(logits.flatten(0, 1), targets), "weight": count, "tokens": Sum(count)}


def build_model(config: ModelConfig, info: dict[str, Any]) -> GPT:
    if min(config.width, config.depth, config.heads) < 1 or config.width % config.heads:
        raise SystemExit("error: --width, --depth and --heads must be at least 1, and --width a multiple of --heads")
    return GPT(config, info["vocabulary"])


def build_optimizer(model: nn.Module, config: ModelConfig, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, (0.9, 0.95), fused=True)


def save_sample(model: Any, batch: dict[str, Tensor], stem: Path) -> Path:
    """Continues the first tokens of each validation sequence."""
    tokens = batch["inputs"][:, :PROMPT_LENGTH]
    while tokens.shape[1] < min(model.config.context, LONGEST_SAMPLE):
        logits = F.linear(model.features(tokens)[:, -1], model.embed.weight)
        chosen = (logits / TEMPERATURE).softmax(-1).multinomial(1)
        tokens = torch.cat([tokens, chosen], dim=1)
    texts = [model.tokenizer.decode(row) for row in tokens.tolist()]
    path = stem.with_suffix(".txt")
    path.write_text("\n\n".join(texts) + "\n", encoding="utf-8")
    return path
