"""What a batch of a Hugging Face dataset costs, beside a shuffling DataLoader. Both load in this process.

python tests/benchmark/indexed.py
"""

import itertools
import os
import statistics
import sys
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
from torch.utils.data import DataLoader, default_collate

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from plumbing.data.indexed import IndexedTraining
from plumbing.data.sources import Loading

ROWS, BATCH, TURNS, BATCHES_IN_A_TURN = 200_000, 64, 60, 40


def seconds_for_a_batch(batches):
    began = time.perf_counter()
    for _ in itertools.islice(batches, BATCHES_IN_A_TURN):
        pass
    return (time.perf_counter() - began) / BATCHES_IN_A_TURN


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    columns = {"tokens": rng.integers(50_000, size=(ROWS, 128)), "label": rng.integers(10, size=ROWS)}
    dataset = datasets.Dataset.from_dict(columns).with_format("torch")
    loading = Loading(0, BATCH, BATCH, default_collate, workers=0, pin=False, ahead=1)
    contenders = IndexedTraining(dataset, loading).read(0, 0, 10**6), iter(DataLoader(dataset, BATCH, shuffle=True))
    turns = [[seconds_for_a_batch(batches) for batches in contenders] for _ in range(TURNS)]
    low, median, high = statistics.quantiles(ours / plain for ours, plain in turns)
    plain = statistics.median(plain for _, plain in turns)
    print(f"a DataLoader takes {1000 * plain:.2f} ms for a batch, and ours {median:.2f}x ({low:.2f}-{high:.2f})")
