"""Which checkpoints a run has: the newest, those that are kept for good, and the best."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

import log_utils
from log_utils import Record
from plumbing.messages import say
from plumbing.ranks import RANK, from_rank_zero
from plumbing.records import is_validated
from plumbing.storage.files import atomic_write, set_aside
from plumbing.storage.reading import list_checkpoints, read_checkpoint, require_loadable
from plumbing.storage.state import State
from plumbing.storage.writer import Writer


class Checkpoints:
    """Every rank calls each method, and rank 0 writes."""

    def __init__(
        self,
        out_dir: Path,
        state: State,
        writer: Writer,
        keep: int,
        keep_every: int = 0,
        before_save: Callable[[int], None] = lambda step: None,
    ) -> None:
        self.folder = out_dir / "checkpoints"
        self.state = state
        self.writer = writer
        self.keep = keep
        self.keep_every = keep_every
        self.before_save = before_save
        self.kept: set[int] = set()  # steps that stay for good
        self.record: Record = {"step": 0}  # of the newest checkpoint
        self.best: Record = {"step": 0, "score": math.inf, "record": {}}
        self.content: Record = {}  # the newest copy of the state

    def restore(self, saved: Record) -> None:
        self.state.restore(saved)
        self.record = saved.get("record", self.record)
        self.kept = set(saved.get("kept", []))

    def roll_back(self, is_comparable: Callable[[Record], bool] = bool) -> None:
        """Brings the files back to the restored step. What is set aside is renamed, and never deleted."""
        step = self.record["step"]
        best, previous = self.folder / "best.pt", self.folder / "best_previous.pt"

        def on_rank_zero() -> Record:
            self.folder.mkdir(parents=True, exist_ok=True)
            for unfinished in self.folder.glob("*.partial"):
                unfinished.unlink()
            for later in [path for number, path in list_checkpoints(self.folder).items() if number > step]:
                set_aside(later, ".damaged")
            self.prune()
            for path in [path for path in (best, previous) if path.exists()]:
                content = read_checkpoint(path)
                if content and content["step"] <= step and is_comparable(content):
                    path.replace(best)
                    return {key: content[key] for key in self.best}
                set_aside(path, ".abandoned" if content else ".damaged")
            return self.best

        self.best = from_rank_zero(on_rank_zero)

    def save(self, record: Record) -> Record:
        """Returns once the state is copied, with the time that took. The file follows. It never saves a state twice."""
        self.before_save(record["step"])
        if record["step"] == self.record["step"] and is_validated(record) == is_validated(self.record):
            return {}
        began = time.perf_counter()
        self.record = dict(record)
        if self.keep_every and record["step"] % self.keep_every == 0:
            self.kept.add(record["step"])
        self.copy_state(record["step"])
        content = self.content | {"record": self.record, "kept": sorted(self.kept)}

        def write() -> None:
            with suppress(OSError), (self.folder.parent / log_utils.METRICS_FILE).open("rb") as log:
                os.fsync(log.fileno())  # or a power cut could leave the log behind the checkpoint
            self.write(content, self.folder / f"step_{content['step']:08d}.pt")
            self.prune()
            (self.folder / "best_previous.pt").unlink(missing_ok=True)

        self.writer.submit(write)
        return from_rank_zero(lambda: {"perf/save_seconds": time.perf_counter() - began})

    def save_if_best(self, record: Record, lowest: str = "", highest: str = "") -> None:
        """Saves best.pt if the record has the `lowest` or the `highest` value of that key so far."""
        key, sign = (lowest, 1) if lowest else (highest, -1)
        best = self.folder / "best.pt"
        if key not in record:
            return say(f"this step has no {key}, so it cannot be best.pt")
        if self.best["step"] and self.best["record"].get(key) != sign * self.best["score"]:  # it is of another metric
            self.writer.submit(partial(set_aside, best, ".abandoned"))
            self.best = {"step": 0, "score": math.inf, "record": {}}
        if not sign * record[key] < self.best["score"]:
            return
        may_be_needed_again = 0 < self.best["step"] <= self.record["step"] < record["step"]  # after a kill
        self.best = {"step": record["step"], "score": sign * record[key], "record": dict(record)}
        if self.content.get("step") != record["step"]:
            self.copy_state(record["step"])
        content = self.content | self.best | {"kept": sorted(self.kept)}

        def write() -> None:
            self.write(content, self.folder / "best.partial")
            if may_be_needed_again and best.exists():
                best.replace(self.folder / "best_previous.pt")
            (self.folder / "best.partial").replace(best)

        self.writer.submit(write)

    def copy_state(self, step: int) -> None:
        self.writer.wait()  # its tasks read the copy that is about to be overwritten
        content = self.state.collect()
        self.content = {"step": step}
        if RANK == 0:
            self.content |= self.state.header | self.writer.hold(content)

    def write(self, content: Record, path: Path) -> None:
        self.state.require_finite(content)
        with atomic_write(path) as file:
            torch.save(content, file)
            file.flush()
            require_loadable(file.name)

    def prune(self) -> None:
        for step, path in list(list_checkpoints(self.folder).items())[self.keep :]:
            if step not in self.kept and not (self.keep_every and step % self.keep_every == 0):
                path.unlink()

    def check(self) -> None:
        """Raises the error of a write that has failed, on rank 0."""
        self.state.require_no_late_part()
        self.writer.raise_errors()

    def wait(self) -> None:
        self.writer.wait()
        self.check()
