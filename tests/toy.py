"""Both the model.py and the data.py of test_train.py. Without --noise, nothing here is random."""

import math
import os
import random
import signal
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

TRAIN_SIZE, VAL_SIZE = 22, 13
FAULT_STEP = 5
job = {"step": 1, "fault": os.environ.get("FAULT")}  # "signal" or "nan" strikes the last rank, once


@dataclass
class DataConfig:
    noise: float = 0.0


@dataclass
class ModelConfig:
    noise: float = 0.0


@dataclass
class Rows:
    """Each has from 0 to 3 points that count, so micro-batches of one size still differ in weight."""

    numbers: range
    noise: float = 0.0

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index]
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(number))
        y = x.sum(1) * (1 if number < TRAIN_SIZE else 0.5)  # validation's are nearer, so its loss falls and rises
        y += self.noise * (torch.rand(()) + random.random() + np.random.rand())
        return {"number": number, "x": x, "y": y, "counts": torch.arange(3) < number % 4}


def build_datasets(config):
    return Rows(range(TRAIN_SIZE), config.noise), Rows(range(100, 100 + VAL_SIZE), config.noise), {}


def build_collate(config, info):
    return torch.utils.data.default_collate


class Line(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.slope = nn.Parameter(noise * torch.randn(4))
        self.bias = nn.Parameter(torch.tensor(0.5))
        self.dropout = nn.Dropout(noise)

    def forward(self, batch):
        guess = self.dropout(batch["x"]) @ self.slope + self.bias + 0.1 * self.training  # a wrong mode shows
        weight = batch["counts"].sum()
        loss = ((guess - batch["y"]).square() * batch["counts"]).sum() / weight.clamp(min=1)
        return {"loss": misbehave(loss, batch) if self.training else loss, "weight": weight}


def misbehave(loss, batch):
    """Also notes the examples that were trained on."""
    with open("seen.txt", "a") as file:
        file.write("".join(f"{number}\n" for number in batch["number"].tolist()))
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    fault = job.pop("fault", None) if is_last_rank and job["step"] == FAULT_STEP else None
    if fault == "signal":
        signal.raise_signal(signal.SIGTERM)
    return loss * math.nan if fault == "nan" else loss


def build_model(config, info):
    return Line(config.noise)


def build_optimizer(model, config, lr, weight_decay):
    """SGD, as Adam would hide a gradient of the wrong size."""
    groups = [{"params": [model.slope]}, {"params": [model.bias], "lr": lr / 2}]
    optimizer = torch.optim.SGD(groups, lr, momentum=0.5, weight_decay=weight_decay)
    optimizer.register_step_post_hook(lambda *_: job.update(step=job["step"] + 1))
    return optimizer


def save_sample(model, batch, stem):
    path = stem.with_suffix(".txt")
    path.write_text(str(model.bias.item()))
    return path
