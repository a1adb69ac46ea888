"""Serves this rank's micro-batches on the device, and keeps the run's place in the data."""

import importlib
import importlib.util
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from log_utils import Record
from plumbing.data.indexed import IndexedTraining, IndexedValidation
from plumbing.data.own_generators import check_own_generators
from plumbing.data.sources import CATCHING_UP, Loaded, Loading, is_stream
from plumbing.data.waiting import ENDED, read_with_care, rounds
from plumbing.job.collectives import CollectiveWatch
from plumbing.job.console import fail, say_once
from plumbing.job.nested import move
from plumbing.job.ranks import RANK, WORLD_SIZE, max_over_ranks, on_any_rank
from plumbing.job.seeds import FORWARD, LOADING, SETUP, seed_all
from plumbing.run import Run

SAMPLE_ITEMS = 8
MOST_READ_AHEAD = 16  # micro-batches
ENDLESS = 10**12  # batches: an edited step may take several, as for a critic


class MicroBatch(NamedTuple):
    batch: Any  # on the device
    size: int  # examples
    number: int  # in the whole run, whichever rank has it; it decides the random draws
    split: str  # its metrics' prefix: train, val or val/NAME
    is_last: bool = True  # of this rank's in the step
    is_filler: bool = False


def open_source(dataset: Any, loading: Loading, split: str) -> Any:
    if is_stream(dataset):
        if not importlib.util.find_spec("plumbing.data.streams"):
            fail(f"the {split} set is a stream, which needs plumbing's streams; bring them back, or use a list")
        streams = importlib.import_module("plumbing.data.streams")
        if split == "train":
            return streams.TrainingStream(dataset, loading)
        return streams.ValidationStream(dataset, loading, split)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        fail(f"the {split} set can be neither indexed nor iterated; give it __len__ and __getitem__, or use a list")
    return IndexedTraining(dataset, loading) if split == "train" else IndexedValidation(dataset, loading)


def by_split(val_set: Any) -> Record:
    """A dict with numbers for keys is one dataset, which those numbers index."""
    if isinstance(val_set, Mapping) and any(isinstance(name, str) for name in val_set):
        if not all(isinstance(name, str) and name for name in val_set):
            fail(f"the validation sets are named {list(val_set)}; give each a name in text")
        return {f"val/{name}": dataset for name, dataset in val_set.items()}
    return {"val": [] if val_set is None else val_set}


class MicroBatches:
    def __init__(self, run: Run, train_set: Any, val_set: Any, info: Record, collate: Callable[..., Any]) -> None:
        cfg = run.cfg
        self.run = run
        pin = run.device.type == "cuda"
        self.loading = Loading(cfg.seed, cfg.batch_size, cfg.micro_batch_size, collate, cfg.workers, pin, ahead=0)
        self.per_step = len(self.loading.cuts[RANK::WORLD_SIZE])
        self.loading.ahead = min(self.per_step, MOST_READ_AHEAD)
        self.train = open_source(train_set, self.loading, "train")
        self.val = {split: open_source(dataset, self.loading, split) for split, dataset in by_split(val_set).items()}
        run.describe_data(self.train.length, {split: source.length for split, source in self.val.items()}, info)
        if RANK == 0 and not is_stream(train_set) and not cfg.eval_only:
            check_own_generators(train_set, self.loading)

        # The counts of the whole run so far. A checkpoint that lacks them had one batch size throughout.
        steps = run.saved.get("step", 0)
        self.examples = steps and steps * run.saved["config"]["train"]["batch_size"]
        self.micro_batches = steps * len(self.loading.cuts)
        self.steps_left = 0
        self.reads_ahead = cfg.workers > 0 or is_stream(train_set)
        self.feed: Iterator[Any] = iter([])
        self.ready: deque[Loaded] = deque()
        self.waited = 0.0  # seconds
        self.has_collective: bool | None = None  # in the model's validation pass

    def on_device(self, batch: Any) -> Any:
        return batch if self.run.device.type == "cpu" else move(batch, self.run.device)

    def first(self, most: int, split: str = "train") -> MicroBatch | None:
        """The first few examples, always loaded alike. Leaves the generators seeded for a forward pass."""
        seed_all(self.loading.seed, SETUP, LOADING)
        items = (self.train if split == "train" else self.val[split]).first(most)
        batch = self.on_device(self.loading.collate(items)) if items else None
        seed_all(self.loading.seed, SETUP, FORWARD)
        return MicroBatch(batch, len(items), SETUP, split, is_filler=True) if items else None

    def for_samples(self) -> Any:
        micro = self.first(SAMPLE_ITEMS, next(iter(self.val))) or self.first(SAMPLE_ITEMS)
        return micro and micro.batch

    def start(self, step: int) -> None:
        """Returns once every rank has data for the next step, or the run is to stop. A collective."""
        watchdog = self.run.watchdog
        self.steps_left = self.run.cfg.steps - step
        if watchdog.vote() or self.steps_left <= 0:
            return
        self.feed = self.train.read(self.micro_batches, self.examples, ENDLESS)
        for source in self.val.values():
            if isinstance(source, IndexedValidation):
                source.start()
        while self.reads_ahead:  # in rounds, so that no rank takes another's long way to its place for a hang
            gave_up = not self.fill(until=time.monotonic() + 0.5)
            any_gave_up, any_is_behind = max_over_ranks(gave_up, self.is_behind())
            if any_gave_up or not any_is_behind:
                break
            if not self.is_behind():
                watchdog.idle_seconds = 0.0
        watchdog.vote()

    def is_behind(self) -> bool:
        return len(self.ready) < self.loading.ahead

    def fill(self, until: float) -> bool:
        """Reads the start of the next step. False if it gave up, because the run is to stop."""
        while self.is_behind() and time.monotonic() < until:
            item = read_with_care(self.feed, "train", self.run.watchdog)
            if item == ENDED:
                return False
            if isinstance(item, Loaded):
                self.ready.append(item)
        return True

    def read_ahead(self) -> None:
        """Meets a loader's error or hang between two steps, where the state is whole and can still be saved."""
        self.steps_left -= 1
        if self.reads_ahead and self.steps_left > 0:
            began = time.perf_counter()
            self.fill(until=float("inf"))
            self.waited += time.perf_counter() - began

    def next_step(self) -> Iterator[MicroBatch]:
        """This rank's share of the next batch."""
        self.examples += self.loading.batch_size
        self.micro_batches += len(self.loading.cuts)
        for remaining in reversed(range(self.per_step)):
            began = time.perf_counter()
            loaded = self.ready.popleft() if self.ready else next(self.feed)
            while not isinstance(loaded, Loaded):
                if loaded == CATCHING_UP:
                    self.run.watchdog.idle_seconds = 0.0
                loaded = next(self.feed)
            self.train.trained_on(loaded)
            micro = MicroBatch(self.on_device(loaded.batch), loaded.size, loaded.number, "train", remaining == 0)
            self.waited += time.perf_counter() - began
            yield micro

    def epoch(self) -> float | None:
        return self.train.epoch(self.examples)

    def state_dict(self) -> Record:
        return {"examples": self.examples, "micro_batches": self.micro_batches, "stream": self.train.state_dict()}

    def load_state_dict(self, state: Record) -> None:
        in_a_step = len(self.loading.cuts)
        self.examples = state["examples"]
        self.micro_batches = -(-state["micro_batches"] // in_a_step) * in_a_step  # the sizes may have changed
        if state["stream"]:
            self.train.load_state_dict(state["stream"])

    def validation(self) -> Iterator[MicroBatch]:
        """This rank's share of each set in turn. A collective, which ends early if the run must hurry."""
        for split, source in self.val.items():
            for loaded, sizes in rounds(source, split, self.run.watchdog):
                is_even = len(set(sizes)) == 1
                if not is_even and self.has_collective is None:
                    with CollectiveWatch() as watch:
                        yield from self.filler(max(sizes), split)
                    self.has_collective = on_any_rank(watch.shapes)
                # With a collective, all ranks make a pass of each size that one of them has.
                for size in sorted(set(sizes) - {0}):
                    if loaded and loaded.size == size:
                        yield MicroBatch(self.on_device(loaded.batch), size, loaded.number, split)
                    elif self.has_collective:
                        say_once("the model has a collective, so idle ranks validate fillers, which do not count")
                        yield from self.filler(size, split)

    def filler(self, size: int, split: str) -> list[MicroBatch]:
        micro = self.first(size, split)
        return [micro] if micro else []

    def with_val_loss(self, results: Record) -> Record:
        """The first of several sets also gives val/loss."""
        key = f"{next(iter(self.val))}/loss"
        return results | {"val/loss": results[key]} if key in results else results
