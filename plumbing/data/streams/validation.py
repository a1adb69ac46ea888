"""A stream as a validation set. A micro-batch holds examples of one shard, so it is the same whoever reads it."""

from collections.abc import Generator
from functools import partial
from itertools import count, cycle
from typing import Any

from plumbing.data.sources import Loaded, Loading
from plumbing.data.streams.cursor import Cursor, first_examples
from plumbing.data.streams.probe import examine
from plumbing.data.streams.readers import in_turn
from plumbing.data.streams.shards import MOST_PIECES
from plumbing.job.console import fail, say_once, warn
from plumbing.job.ranks import RANK, WORLD_SIZE
from plumbing.job.seeds import LOADING, seed_all


class ValidationStream:
    def __init__(self, dataset: Any, loading: Loading, name: str) -> None:
        self.loading = loading
        title = f"the {name} stream"
        self.shards, traits = examine(dataset, title, loading, is_training=False)
        if not self.shards.can_rewind:
            fail(f"{title} is a generator, which can be read only once; return a list, or an object with an __iter__")
        if not traits.repeats:
            warn(f"{title} differs each time it is read, so its numbers may vary by chance; seed it")
        self.length = None if traits.checksums else 0  # a stream's __len__ may be a guess
        self.shards = self.shards.for_readers(MOST_PIECES)

        # Ranks can take turns at one shard only if they all see the same examples in it.
        self.sharers = max(1, WORLD_SIZE // self.shards.count) if traits.repeats else 1
        if self.sharers > 1:
            cause = self.shards.why_whole if self.shards.count == 1 else f"has {self.shards.count} shards"
            say_once(f"{title} {cause}, so processes skip each other's examples")

    def first(self, most: int) -> list[Any]:
        return first_examples(self.shards, most)

    def read(self) -> Generator:
        group, turn = divmod(RANK, self.sharers)
        own = range(self.shards.count)[group :: -(-WORLD_SIZE // self.sharers)]
        workers = min(self.loading.workers, len(own))
        readers = max(1, workers)
        turns = cycle(range(readers))  # in a fixed order, so that the sums round alike in every run
        return in_turn(self.shards.title, partial(self.work, own, readers, turn), workers, self.loading, turns)

    def work(self, own: range, readers: int, turn: int, reader: int) -> Generator:
        for index in own[reader::readers]:
            cursor = Cursor(self.shards, index, 0)
            for position in count():
                items = cursor.take(self.loading.micro_batch_size)
                if not items:
                    break
                if position % self.sharers == turn:
                    number = -2 - position * self.shards.count - index
                    seed_all(self.loading.seed, number, LOADING)
                    yield Loaded(number, len(items), self.loading.collate(items))
