"""Reads a dataset that can be indexed."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from log_utils import Record
from plumbing.data.epochs import Hooked
from plumbing.data.indexed import fetch
from plumbing.data.order import examples_at
from plumbing.data.sources import PROBED, MicroBatch, Reading, deliver
from plumbing.data.workers import in_workers
from plumbing.messages import require
from plumbing.ranks import RANK, WORLD_SIZE
from plumbing.seeds import LOADING, SETUP, seed_all

MOST_READ_TO_PROBE = 1024  # examples, since each job pays for them at its start


class Batches:
    """This rank's micro-batches of a dataset that can be indexed. A batch's are dealt to the ranks in turn."""

    def __init__(self, cfg: Reading, dataset: Any, split: str, collate: Callable[[list[Any]], Any]) -> None:
        self.cfg = cfg
        self.dataset = dataset
        self.split = split
        self.collate = collate
        self.length: Any = len(dataset)
        self.examples = 0  # taken by all ranks in the whole run
        self.micro_batches = 0  # likewise
        self.waited = 0.0  # seconds
        self.feed: Any = None
        self.feed_is_at = (0, 0)  # a step and a batch size
        self.ready: list[Any] | None = None

    def take(self, step: int, batch_size: int) -> list[MicroBatch]:
        self.read_ahead(step, batch_size)
        loaded, self.ready = self.ready or [], None
        cuts = len(self.starts(batch_size))
        self.examples += batch_size
        self.micro_batches = round_up(self.micro_batches, cuts) + cuts
        self.feed_is_at = (step + 1, batch_size)
        return [deliver(self.cfg.device, self.split, *each) for each in loaded]

    def read_ahead(self, step: int, batch_size: int) -> None:
        """Loads what take() will give. The place in the data stays as it is."""
        began = time.perf_counter()
        feed_step, feed_batch_size = self.feed_is_at
        follows_the_step = isinstance(self.dataset, Hooked) and self.dataset.with_step
        if batch_size != feed_batch_size or (step != feed_step and follows_the_step):
            self.close()
            self.feed = self.load(self.requests(step, batch_size), self.cfg.workers)
            self.feed_is_at = (step, batch_size)
        if self.ready is None:
            self.ready = [next(self.feed) for _ in self.starts(batch_size)[RANK::WORLD_SIZE]]
        self.waited += time.perf_counter() - began

    def starts(self, count: int) -> range:
        return range(0, count, self.cfg.micro_batch_size)

    def requests(self, first_step: int, batch_size: int) -> Iterator[tuple[Any, ...]]:
        starts = self.starts(batch_size)
        examples = self.examples
        micro_batches = round_up(self.micro_batches, len(starts))
        for step in itertools.count(first_step):
            for cut in range(RANK, len(starts), WORLD_SIZE):
                size = min(starts.step, batch_size - starts[cut])
                position = examples + starts[cut]
                yield micro_batches + cut, examples_at(self.cfg.seed, self.length, position, size), position, step
            examples += batch_size
            micro_batches += len(starts)

    def read_once(self) -> Iterator[MicroBatch]:
        """This rank's share of one pass, in the dataset's own order."""
        own = self.starts(self.length)[RANK::WORLD_SIZE]
        with closing(self.load(map(self.in_order_from, own), min(self.cfg.workers, len(own)))) as loaded:
            yield from (deliver(self.cfg.device, self.split, *each) for each in loaded)

    def in_order_from(self, start: int) -> tuple[int, range]:
        size = self.cfg.micro_batch_size
        return SETUP - 1 - start // size, range(self.length)[start : start + size]

    def first(self, count: int) -> Any:
        (batch,) = self.look([(SETUP, range(self.length)[:count])])
        return batch

    def probe(self, readings: int) -> list[list[Any]]:
        """Reads a few examples several times, each as a batch of one.

        Their micro-batches come first, as the run would read them: a dataset may keep what it first draws.
        """
        size = self.cfg.micro_batch_size
        if self.split == "train":
            order = examples_at(self.cfg.seed, self.length, 0, min(self.cfg.batch_size, round_up(PROBED, size)))
            requests: list[Any] = [(start // size, order[start : start + size]) for start in self.starts(len(order))]
            indices = order[:PROBED]
        else:
            spread = range(0, self.length, math.ceil(self.length / PROBED))
            starts = sorted({index - index % size for index in spread})[: math.ceil(MOST_READ_TO_PROBE / size)]
            requests = [self.in_order_from(start) for start in starts]
            indices = [index for index in spread if index < starts[-1] + size]
        singles = [(SETUP, [index]) for index in indices]
        with closing(self.look(requests + singles * readings)) as batches:
            examples = list(itertools.islice(batches, len(requests), None))
        return [examples[start : start + len(singles)] for start in range(0, len(examples), len(singles))]

    def look(self, requests: list[Any]) -> Generator[Any]:
        with closing(self.load(requests, min(self.cfg.workers, 1))) as loaded:
            yield from (batch for batch, _, _ in loaded)

    def load(self, requests: Iterable[Any], workers: int) -> Generator[Any]:
        """With workers, this process reads nothing: a file that it opened, they would share."""
        with closing(in_workers(self, requests, workers) if workers else (self[each] for each in requests)) as loaded:
            for each in loaded:
                if isinstance(each, SystemExit):
                    raise each
                yield each

    def __getitem__(self, request: tuple[Any, ...]) -> Any:
        """Loads a whole micro-batch, under its own seed, in whichever process is asked."""
        number, indices, *place = request
        seed_all(self.cfg.seed, number, LOADING, self.cfg.device)
        try:
            require(len(self.dataset) == self.length, f"the {self.split} set's length has changed; keep it fixed")
            is_placed = isinstance(self.dataset, Hooked)
            items = self.dataset.fetch_at(indices, *place) if is_placed else fetch(self.dataset, indices)
            return self.collate(items), len(indices), number
        except SystemExit as refusal:  # a worker would die of it
            return refusal

    def epoch(self) -> float:
        return self.examples / self.length

    def state_dict(self) -> Record:
        return {"examples": self.examples, "micro_batches": self.micro_batches, "stream": {}}

    def load_state_dict(self, state: Record) -> None:
        self.examples = state["examples"]
        self.micro_batches = state["micro_batches"]

    def close(self) -> None:
        if self.feed:
            self.feed.close()
        self.ready = None


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
