"""Micro-batches from a dataset that has a length and can be indexed."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from log_utils import Record
from plumbing.data.order import examples_at
from plumbing.data.sources import WAITING, Loaded, Loading, cut
from plumbing.job.ranks import RANK, WORLD_SIZE
from plumbing.job.seeds import LOADING, SETUP, seed_all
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


@dataclasses.dataclass
class MicroBatchReader:
    """A dataset of whole micro-batches, so that each is seeded in whichever process loads it."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int

    def __getitem__(self, request: tuple[int, Any]) -> tuple[int, int, Any]:
        number, indices = request
        seed_all(self.seed, number, LOADING)
        return number, len(indices), self.collate(fetch(self.dataset, indices))


class Indexed:
    def __init__(self, dataset: Any, loading: Loading) -> None:
        self.dataset, self.loading = dataset, loading
        self.length: Any = len(dataset)

    def first(self, most: int) -> list[Any]:
        return fetch(self.dataset, range(min(most, self.length)))

    def load(self, requests: Iterable[Any], ahead: int) -> Iterator[Any]:
        """Starts the workers at once. With none, a DataLoader would add nothing but its overhead."""
        loading = self.loading
        reader = MicroBatchReader(self.dataset, loading.collate, loading.seed)
        items: Iterable[Any] = map(reader.__getitem__, requests)
        if loading.workers:
            items = Feed("the data", reader, requests, loading.workers, loading.pin, ahead=-(-ahead // loading.workers))
        return (WAITING if item is None else Loaded(*item) for item in items)


class IndexedTraining(Indexed):
    """Its place follows from the count of examples, so it has no state."""

    def read(self, micro_batches: int, examples: int, steps: int) -> Iterator[Any]:
        return self.load(self.requests(micro_batches, examples, steps), self.loading.ahead)

    def requests(self, micro_batches: int, examples: int, steps: int) -> Iterator[tuple[int, list[int]]]:
        cuts = self.loading.cuts
        for _ in range(steps):
            for i in range(RANK, len(cuts), WORLD_SIZE):
                start = examples + cuts[i].start
                yield micro_batches + i, examples_at(self.loading.seed, self.length, start, len(cuts[i]))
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
    def __init__(self, dataset: Any, loading: Loading) -> None:
        super().__init__(dataset, loading)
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
