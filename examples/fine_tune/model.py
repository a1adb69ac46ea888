"""A pretrained Hugging Face backbone with a new classifier head. The template's data.py reads the images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, ImageProcessingMixin


@dataclass
class ModelConfig:
    backbone: str = "microsoft/resnet-50"  # a model on the Hugging Face hub, or a folder that holds one
    backbone_lr: float = 1e-4  # the backbone's peak rate; --lr is the head's
    freeze_backbone: bool = False  # train the head alone


class Classifier(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, classes: list[str], image_size: int) -> None:
        super().__init__()
        self.classes = classes
        self.backbone = AutoModel.from_pretrained(config.backbone, trust_remote_code=False)
        self.backbone.requires_grad_(not config.freeze_backbone)
        processor, _ = ImageProcessingMixin.get_image_processor_dict(config.backbone)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(processor[f"image_{name}"]).view(3, 1, 1), persistent=False)
        with torch.no_grad():
            width = self.features(torch.zeros(1, 3, image_size, image_size)).shape[1]
        self.head = nn.Linear(width, len(classes))

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its pretrained statistics, so that the result does not hang on how a batch is cut."""
        super().train(mode)
        self.backbone.eval()
        return self

    def features(self, images: Tensor) -> Tensor:
        return self.backbone(((images + 1) / 2 - self.mean) / self.std).pooler_output.flatten(1)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, labels = self.head(self.features(batch["image"])), batch["label"]
        return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def build_model(config: ModelConfig, info: dict[str, Any]) -> Classifier:
    if len(info["classes"]) < 2:
        raise SystemExit("error: a classifier needs two classes or more; give --data one subfolder for each")
    try:
        return Classifier(config, info["classes"], info["image_size"])
    except OSError as error:
        raise SystemExit(f"error: cannot load --backbone {config.backbone}: {error}") from None


def build_optimizer(model: Any, config: ModelConfig, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    groups = [{"params": model.head.parameters()}, {"params": model.backbone.parameters(), "lr": config.backbone_lr}]
    return torch.optim.AdamW(groups, lr, weight_decay=weight_decay, fused=True)


def save_sample(model: Any, batch: dict[str, Tensor], stem: Path) -> Path:
    guesses = model.head(model.features(batch["image"])).argmax(1)
    lines = [
        f"{model.classes[label]}: taken for {model.classes[guess]}\n"
        for label, guess in zip(batch["label"], guesses, strict=True)
    ]
    (path := stem.with_suffix(".txt")).write_text("".join(lines), encoding="utf-8", errors="replace")
    return path
