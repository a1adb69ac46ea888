"""Serves this rank's micro-batches on the device, and keeps the run's place in the data."""

import copy
import importlib
import importlib.util
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from log_utils import Record
from plumbing.data.indexed import Indexed, IndexedTraining, IndexedValidation, with_method
from plumbing.data.probe import check_examples
from plumbing.data.sources import CATCHING_UP, Loaded, Loading, is_stream
from plumbing.data.waiting import ENDED, read_with_care, rounds
from plumbing.job.collectives import CollectiveWatch
from plumbing.job.console import fail, say, say_once, warn
from plumbing.job.nested import can_pin_for, is_dense, move, tensors_in
from plumbing.job.ranks import RANK, WORLD_SIZE, max_over_ranks, on_any_rank
from plumbing.job.seeds import FORWARD, LOADING, SETUP, seed_all
from plumbing.job.workers import where_it_is_read

if TYPE_CHECKING:
    from plumbing.run import Run

SAMPLE_ITEMS = 8
MOST_READ_AHEAD = 16  # micro-batches
ENDLESS = 10**12  # batches: an edited step may take several, as for a critic
IGNORED_LABEL = -100  # torch's and Hugging Face's
SEARCHED_FOR_LABELS = 50  # micro-batches at a job's start, and all of validation's


class CutShort(Exception):
    """A signal or a failure has ended a validation early, on all ranks."""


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
        if hasattr(dataset, "set_step"):
            warn(f"the {split} set is a stream, whose set_step is never called; pass the step to the model instead")
        streams = importlib.import_module("plumbing.data.streams")
        if split == "train":
            return streams.TrainingStream(dataset, loading)
        return streams.ValidationStream(dataset, loading, split)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        fail(f"the {split} set can be neither indexed nor iterated; give it __len__ and __getitem__, or use a list")
    return IndexedTraining(dataset, loading) if split == "train" else IndexedValidation(dataset, loading, split)


def has_ignored_labels(batch: Any) -> bool:
    on_host = [tensor for tensor in tensors_in(batch) if tensor.is_cpu and is_dense(tensor) and tensor.numel()]
    return any(tensor.dtype == torch.int64 and tensor.numpy().min() == IGNORED_LABEL for tensor in on_host)


def by_split(val_set: Any) -> Record:
    """A dict with numbers for keys is one dataset, which those numbers index."""
    if isinstance(val_set, Mapping) and any(isinstance(name, str) for name in val_set):
        if not all(isinstance(name, str) and name for name in val_set):
            fail(f"the validation sets are named {list(val_set)}; give each a name in text")
        return {f"val/{name}": dataset for name, dataset in val_set.items()}
    return {"val": [] if val_set is None else val_set}


class Batches:
    """It leaves the generators seeded for build_model, which needs its `info` and so comes after it."""

    def __init__(self, run: "Run", build_datasets: Callable[..., Any], build_collate: Callable[..., Any]) -> None:
        cfg, _, data_cfg = run.configs
        self.run = run
        seed_all(cfg.seed, SETUP, LOADING)
        self.train_set, self.val_set, self.info = build_datasets(data_cfg)
        collate = build_collate(data_cfg, self.info)
        pin = can_pin_for(run.device)
        self.loading = Loading(cfg.seed, cfg.batch_size, cfg.micro_batch_size, collate, cfg.workers, pin, ahead=0)
        self.per_step = len(self.loading.cuts[RANK::WORLD_SIZE])
        self.loading.ahead = min(self.per_step, MOST_READ_AHEAD)
        self.train = open_source(self.train_set, self.loading, "train")
        self.val = self.open_sets(by_split(self.val_set))

        # The counts of the whole run so far. A checkpoint that lacks them had one batch size throughout.
        steps = run.saved.get("step", 0)
        self.examples = steps and steps * run.saved["config"]["train"]["batch_size"]
        self.micro_batches = steps * len(self.loading.cuts)
        self.turn_epochs_into_steps(steps, run.saved.get("batches", {}).get("examples", self.examples))
        run.describe_data(self.train.length, {split: source.length for split, source in self.val.items()}, self.info)
        for source in [*([] if cfg.eval_only else [self.train]), *self.val.values()]:
            if isinstance(source, Indexed):
                check_examples(source)
        stepped = {id(dataset) for dataset in with_method(self.train_set, "set_step")}
        if any(id(each) in stepped for val in by_split(self.val_set).values() for each in with_method(val, "set_step")):
            warn("validation shares a dataset that has set_step, and so changes with --workers; give it its own")

        self.steps_left = 0
        self.reads_ahead = cfg.workers > 0 or is_stream(self.train_set)
        self.feed: Any = None
        self.ready: deque[Loaded] = deque()
        self.waited = 0.0  # seconds
        self.served = 0  # micro-batches, in this job
        self.has_collective: bool | None = None  # in the model's validation pass
        self.firsts: dict[Any, Any] = {}  # from workers, since each costs a fork
        seed_all(cfg.seed, SETUP, FORWARD)

    def open_sets(self, sets: Record) -> Record:
        return {split: open_source(dataset, self.loading, split) for split, dataset in sets.items()}

    def turn_epochs_into_steps(self, steps: int, examples: int) -> None:
        cfg, *others = self.run.configs
        is_ours = not any(hasattr(config, "epochs") for config in others)  # a flag of model.py's stays its own
        if is_ours and {"steps", "epochs"} <= self.run.flags.keys():
            fail("--steps and --epochs both say how long the run is; give only one")
        if not is_ours or "steps" in self.run.flags:
            cfg.epochs = 0
        if not getattr(cfg, "epochs", 0) or cfg.eval_only:
            return
        if self.train.length is None:
            fail("--epochs needs the size of the training stream; give the stream a __len__, or use --steps")
        left = Fraction(str(cfg.epochs)) * self.train.length - examples
        cfg.steps = steps + max(0, math.ceil(left / cfg.batch_size))
        say(f"--epochs {cfg.epochs:g} ends at step {cfg.steps}")

    def on_device(self, batch: Any) -> Any:
        return batch if self.run.device.type == "cpu" else move(batch, self.run.device)

    def first(self, most: int, split: str = "train", sources: Record | None = None) -> MicroBatch | None:
        """The first few examples, always loaded alike. Leaves the generators seeded for a forward pass."""
        source = self.train if split == "train" else (sources or self.val)[split]
        workers = self.loading.workers
        key = source, most
        if key not in self.firsts or not workers:
            self.firsts[key] = where_it_is_read(f"the {split} set", workers, partial(self.load_first, source, most))
        size, batch = copy.deepcopy(self.firsts[key]) if workers else self.firsts.pop(key)
        seed_all(self.loading.seed, SETUP, FORWARD)
        return MicroBatch(self.on_device(batch), size, SETUP, split, is_filler=True) if size else None

    def load_first(self, source: Any, most: int) -> tuple[int, Any]:
        seed_all(self.loading.seed, SETUP, LOADING)
        items = source.first(most)
        return len(items), self.loading.collate(items) if items else None

    def for_samples(self) -> Any:
        micro = self.first(SAMPLE_ITEMS, next(iter(self.val))) or self.first(SAMPLE_ITEMS)
        return micro and micro.batch

    def start(self, step: int) -> None:
        """Returns once every rank has data for the next step, or the run is to stop. A collective."""
        watchdog = self.run.watchdog
        self.steps_left = self.run.cfg.steps - step
        if watchdog.vote() or self.steps_left <= 0:
            return
        self.loading.first_step = step + 1
        self.feed = self.train.read(self.micro_batches, self.examples, ENDLESS)
        self.run.scope.callback(self.feed.close)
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
        """This rank's share of the next batch. Each comes with the generators seeded for its pass."""
        if self.feed is None:
            fail("batches.next_step() belongs inside the loop over run.steps(), which finds the place in the data")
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
            yield from self.serve(micro, loaded.batch)

    def serve(self, micro: MicroBatch, on_host: Any) -> Iterator[MicroBatch]:
        seed_all(self.loading.seed, micro.number, FORWARD)
        yield micro
        self.served += 1
        is_searched = self.served <= SEARCHED_FOR_LABELS or micro.split != "train"
        if is_searched and self.run.scope.lacks_weight and has_ignored_labels(on_host):
            warn(
                f'the batch has labels of {IGNORED_LABEL}, but the model returns no "weight", so its loss counts by '
                f'examples and changes with --micro-batch-size; add "weight": (labels != {IGNORED_LABEL}).sum() to its '
                "output, with labels[:, 1:] if it shifts them. If the loss is a mean over examples, give their number."
            )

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

    def validation(self, **other_sets: Any) -> Iterator[MicroBatch]:
        """This rank's share of each validation set in turn, or of those given, as in validation(test=test_set).

        A collective, which ends early if the run must hurry.
        """
        sources = self.open_sets(other_sets) or self.val
        for split, source in sources.items():
            for loaded, sizes in rounds(source, split, self.run.watchdog):
                is_even = len(set(sizes)) == 1
                if not is_even and self.has_collective is None:
                    noticed: list[Any] = []
                    fillers = self.filler(max(sizes), split, sources)
                    with CollectiveWatch(noticed.append):
                        yield from fillers
                    self.has_collective = on_any_rank(noticed)
                # With a collective, all ranks make a pass of each size that one of them has.
                for size in sorted(set(sizes) - {0}):
                    if loaded and loaded.size == size:
                        micro = MicroBatch(self.on_device(loaded.batch), size, loaded.number, split)
                        yield from self.serve(micro, loaded.batch)
                    elif self.has_collective:
                        say_once("the model has a collective, so idle ranks validate fillers, which do not count")
                        yield from self.filler(size, split, sources)
        if self.run.is_evaluating and self.run.watchdog.must_hurry():
            raise CutShort

    def filler(self, size: int, split: str, sources: Record) -> list[MicroBatch]:
        micro = self.first(size, split, sources)
        return [micro] if micro else []

    def with_val_loss(self, results: Record) -> Record:
        """The first of several sets also gives val/loss."""
        key = f"{next(iter(self.val))}/loss"
        return results | {"val/loss": results[key]} if key in results else results
