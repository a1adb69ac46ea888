"""A bank of motif detectors, slid along both strands. A sequence is scored by each detector's best match."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from log_utils import Collect

MOTIFS_SHOWN = 3


@dataclass
class ModelConfig:
    motifs: int = 32  # detectors
    motif_length: int = 13  # bases that each one sees; odd


class BindingModel(nn.Module):
    one_hot: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # Padding, A, C, G, T and N. Padding is all zeros, like what a convolution adds at the ends.
        one_hot = torch.cat([torch.zeros(1, 4), torch.eye(4), torch.full((1, 4), 0.25)])
        self.register_buffer("one_hot", one_hot, persistent=False)
        self.detect = nn.Conv1d(4, config.motifs, config.motif_length, padding="same")
        self.head = nn.Linear(config.motifs, 1)

    def score(self, bases: Tensor) -> Tensor:
        """The log-odds of binding."""
        strand = self.one_hot[bases].transpose(1, 2)
        other_strand = strand.flip(1, 2)  # ACGT backwards is its own complement
        matches = torch.maximum(self.detect(strand), self.detect(other_strand).flip(2))
        matches = matches.relu().masked_fill(bases[:, None] == 0, 0)  # or the batch's padding would change the score
        return self.head(matches.amax(dim=2)).squeeze(1).float()

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        labels = batch["labels"]
        scores = self.score(batch["bases"])
        loss = F.binary_cross_entropy_with_logits(scores, labels.float())
        return {"loss": loss, "auroc": Collect(roc_auc_score, labels, scores)}  # not a mean of the batches' AUROCs


def build_model(config: ModelConfig, info: dict[str, Any]) -> BindingModel:
    if config.motifs < 1 or config.motif_length < 1 or config.motif_length % 2 == 0:
        raise SystemExit("error: --motifs and --motif-length must be at least 1, and --motif-length odd")
    return BindingModel(config)


def build_optimizer(model: nn.Module, config: ModelConfig, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True)


def save_sample(model: Any, batch: dict[str, Tensor], stem: Path) -> Path:
    """The favourite bases of the detectors that speak most for binding."""
    strongest = model.head.weight[0].argsort(descending=True)[:MOTIFS_SHOWN]
    favourites = model.detect.weight[strongest].argmax(dim=1)
    lines = ["".join("ACGT"[base] for base in motif) + "\n" for motif in favourites.tolist()]
    path = stem.with_suffix(".txt")
    path.write_text("".join(lines))
    return path
