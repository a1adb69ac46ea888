"""Micro-batches from a dataset that has a length and can be indexed."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from log_utils import Record
from plumbing.data.order import examples_at
from plumbing.data.sources import WAITING, Loaded, Loading, cut
from plumbing.job.ranks import RANK, WORLD_SIZE
from plumbing.job.seeds import EPOCH, LOADING, SETUP, keeping_generators, seed_all
from plumbing.job.workers import Feed


@functools.cache
def fetches_many(kind: type) -> bool:
    """Whether it has a __getitems__ to use. An inherited one would go around a subclass's own __getitem__."""
    for ancestor in kind.__mro__:
        if "__getitems__" in vars(ancestor) or "__getitem__" in vars(ancestor):
            return callable(vars(ancestor).get("__getitems__"))
    return False


def fetch(dataset: Any, indices: Iterable[int]) -> list[Any]:
    indices = list(indices)
    if indices and fetches_many(type(dataset)):  # type: ignore[arg-type]
        items = dataset.__getitems__(indices)
        if isinstance(items, list) and len(items) == len(indices):  # some return a batch, which collate cannot take
            return items
    return [dataset[index] for index in indices]


def with_method(dataset: Any, name: str) -> list[Any]:
    """The dataset if it has that method, or else those inside torch's wrappers that do."""
    if hasattr(dataset, name):
        return [dataset]
    if isinstance(dataset, Subset):
        return with_method(dataset.dataset, name)
    inner = dataset.datasets if isinstance(dataset, (ConcatDataset, StackDataset)) else []
    return [each for part in (inner.values() if isinstance(inner, dict) else inner) for each in with_method(part, name)]


@dataclasses.dataclass
class MicroBatchReader:
    """A dataset of whole micro-batches, so that each is seeded in whichever process loads it."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int
    epochs: dict[int, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.with_epoch = with_method(self.dataset, "set_epoch")
        self.with_step = with_method(self.dataset, "set_step")

    def __getitem__(self, request: tuple[Any, ...]) -> tuple[int, int, Any]:
        """A request is a number and indices; for training, also the examples before them, and the step."""
        number, indices, *place = request
        seed_all(self.seed, number, LOADING)
        items = self.for_training(indices, *place) if place else self.for_a_look(indices)
        return number, len(indices), self.collate(items)

    def for_training(self, indices: list[int], start: int, step: int) -> list[Any]:
        for dataset in self.with_step:
            dataset.set_step(step)
        if not self.with_epoch:
            return fetch(self.dataset, indices)
        items = []
        length = len(self.dataset)
        for epoch, part in itertools.groupby(enumerate(indices, start), lambda pair: pair[0] // length):
            self.set_epoch(self.with_epoch, epoch)
            items += fetch(self.dataset, [index for _, index in part])
        return items

    def for_a_look(self, indices: Iterable[int]) -> list[Any]:
        """Training may have moved on a dataset that validation shares."""
        self.set_epoch([dataset for dataset in self.with_epoch if id(dataset) in self.epochs], 0)
        return fetch(self.dataset, indices)

    def set_epoch(self, datasets: list[Any], epoch: int) -> None:
        for dataset in datasets:
            if self.epochs.get(id(dataset)) != epoch:
                self.epochs[id(dataset)] = epoch
                with keeping_generators():
                    seed_all(self.seed, epoch, EPOCH)  # so that all workers agree on what it draws
                    dataset.set_epoch(epoch)


class Indexed:
    def __init__(self, dataset: Any, loading: Loading, split: str = "train") -> None:
        self.dataset = dataset
        self.loading = loading
        self.title = f"the {'training' if split == 'train' else split} set"
        self.length: Any = len(dataset)
        self.reader = MicroBatchReader(dataset, loading.collate, loading.seed, loading.epochs)

    def first(self, most: int) -> list[Any]:
        return self.reader.for_a_look(range(min(most, self.length)))

    def load(self, requests: Iterable[Any], ahead: int) -> Iterator[Any]:
        """Starts the workers at once. With none, a DataLoader would add nothing but its overhead."""
        workers = self.loading.workers
        items: Iterable[Any] = map(self.reader.__getitem__, requests)
        if workers:
            items = Feed(self.title, self.reader, requests, workers, self.loading.pin, ahead=-(-ahead // workers))
        return (WAITING if item is None else Loaded(*item) for item in items)


class IndexedTraining(Indexed):
    """Its place follows from the count of examples, so it has no state."""

    def read(self, micro_batches: int, examples: int, steps: int) -> Iterator[Any]:
        return self.load(self.requests(micro_batches, examples, steps), self.loading.ahead)

    def requests(self, micro_batches: int, examples: int, steps: int) -> Iterator[tuple[int, list[int], int, int]]:
        cuts = self.loading.cuts
        for step in range(self.loading.first_step, self.loading.first_step + steps):
            for i in range(RANK, len(cuts), WORLD_SIZE):
                start = examples + cuts[i].start
                indices = examples_at(self.loading.seed, self.length, start, len(cuts[i]))
                yield micro_batches + i, indices, start, step
            micro_batches += len(cuts)
            examples += self.loading.batch_size

    def trained_on(self, loaded: Loaded) -> None:
        pass

    def epoch(self, examples: int) -> float:
        return examples / self.length

    def state_dict(self) -> Record:
        return {}

    def load_state_dict(self, state: Record) -> None:
        pass


class IndexedValidation(Indexed):
    def __init__(self, dataset: Any, loading: Loading, split: str = "val") -> None:
        super().__init__(dataset, loading, split)
        cuts = cut(self.length, loading.micro_batch_size)
        self.requests = [(SETUP - 1 - i, cuts[i]) for i in range(RANK, len(cuts), WORLD_SIZE)]
        self.passes: Iterator[Any] | None = None

    def start(self) -> Iterator[Any]:
        """One pass after another, so that the workers are forked once, and before a checkpoint's copy exists."""
        if self.passes is None:
            self.passes = self.load(itertools.cycle(self.requests), ahead=2) if self.requests else iter([])
        return self.passes

    def read(self) -> Iterator[Any]:
        passes, self.passes = self.start(), None  # one that is left in mid-pass cannot be used again
        remaining = len(self.requests)
        while remaining:
            item = next(passes)
            remaining -= item is not WAITING
            yield item
        self.passes = passes
