"""How far the run is and how fast it goes, in records and on the console."""

import sys
import time
from typing import Any, Protocol

import torch
from tqdm import tqdm

from log_utils import Max, Record, exclude, include, printable, reduce_log
from plumbing.messages import say
from plumbing.ranks import RANK
from plumbing.records import is_validated

LEAST_BAR_WIDTH = 10  # with its edges, and a margin for counters that grow


class Counted(Protocol):
    examples: int  # taken by all ranks in the whole run
    waited: float  # seconds

    def epoch(self) -> float | None: ...


class Meter:
    """The part of a record that tells where the run is and how fast it goes."""

    def __init__(self, device: str, batches: Counted) -> None:
        self.peak_memory = getattr(torch.get_device_module(device), "max_memory_allocated", None)
        self.batches = batches
        self.restart()

    def restart(self) -> None:
        self.began = time.perf_counter()
        self.examples_before = self.batches.examples
        self.batches.waited = 0.0

    def read(self) -> Record:
        """Since the last restart. A collective."""
        mine: Record = {"time": time.time(), "perf/seconds": time.perf_counter() - self.began}
        mine["perf/data_wait_fraction"] = self.batches.waited / mine["perf/seconds"]
        if self.peak_memory:
            mine["perf/peak_gpu_gib"] = Max(self.peak_memory() / 2**30)
        record = reduce_log(mine)
        record["perf/examples_per_second"] = (self.batches.examples - self.examples_before) / record["perf/seconds"]
        epoch = self.batches.epoch()
        return record if epoch is None else {"epoch": epoch} | record


def with_progress_bar(steps: range) -> tqdm:
    """It shows on rank 0, and only on a terminal."""
    tqdm.monitor_interval = 0  # its thread for that would outlive the run
    done = steps.start - 1
    is_hidden = True if RANK else None
    return tqdm(
        steps, total=done + len(steps), initial=done, miniters=1, file=sys.stdout, dynamic_ncols=True, disable=is_hidden
    )


def shorten(value: Any) -> Any:
    return f"{value:.5g}" if isinstance(value, float) else value


def show(record: Record, bar: tqdm | None = None) -> None:
    """A sink. A terminal gets the metrics on its bar, and a line only for a validated step."""
    shown = exclude("time", "*_seconds", "*/seconds", "*_fraction")(record)
    words = {key: printable(f"{key} {value}") for key, value in shown.items() if not isinstance(value, dict)}
    has_bar = bar is not None and not bar.disable
    if bar is not None and has_bar:
        by_importance = include("train/loss")(words) | include("lr")(words) | include("train/*", "val/*")(words)
        bar.set_postfix_str(as_many_as_fit([word.removeprefix("train/") for word in by_importance.values()], bar))
    if is_validated(record) or not has_bar:
        say("  ".join(words.values()))


def as_many_as_fit(words: list[str], bar: tqdm) -> str:
    state: Record = {**bar.format_dict, "postfix": None, "ncols": 0, "rate": 1.0}
    counters = bar.format_meter(**state)  # at a width of 0, it draws no bar
    room = (bar.format_dict["ncols"] or sys.maxsize) - len(counters) - LEAST_BAR_WIDTH
    while len(words) > 1 and len("  ".join(words)) > room:
        words.pop()
    return "  ".join(words)
