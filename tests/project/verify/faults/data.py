"""Ragged rows for the tests of plumbing.verify. --faults plants mistakes here and in model.py."""

import os
import tempfile
import time
from dataclasses import dataclass

import numpy as np
import torch

curriculum = {"level": 0}


@dataclass
class DataConfig:
    faults: str = ""
    augment: float = 0.0


class Rows:
    def __init__(self, count, faults, augment):
        self.rows, self.faults, self.augment = torch.randn(count, 5, 4), faults, augment
        self.generator = np.random.default_rng(None if "unseeded" in faults else 0)
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(bytes(range(256)))
        if "splits_itself" in faults:
            self.rows = self.rows[int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] + self.augment * torch.randn(4)
        if "unseeded" in self.faults or "own_generator" in self.faults:
            row = row + self.generator.normal()
        if "set_order" in self.faults:
            row = row + sum(place * ord(letter) for place, letter in enumerate(set("abcdefghijklmnop"))) % 97 / 97
        if "shared_handle" in self.faults:
            self.file.seek(index)
            time.sleep(0.002)
            row = row + self.file.read(1)[0] / 64
        if "curriculum" in self.faults:
            row = row + curriculum["level"]
        return row, torch.arange(5) <= index % 5


def build_datasets(config):
    return Rows(64, config.faults, config.augment), Rows(19, "", 0.0), {}


def build_collate(config, info):
    return torch.utils.data.default_collate
