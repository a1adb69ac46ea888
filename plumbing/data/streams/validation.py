"""A stream as a validation set. A micro-batch holds examples of one shard, so it is the same whoever reads it."""

from collections.abc import Generator, Iterator
from functools import partial
from itertools import count
from typing import Any

from plumbing.data.sources import WAITING, Loaded, Loading
from plumbing.data.streams.probe import examine
from plumbing.data.streams.readers import readers
from plumbing.data.streams.reading import Reading, first_examples
from plumbing.data.streams.shards import MOST_PIECES, HuggingFaceShards
from plumbing.job.console import fail, say_once, warn
from plumbing.job.ranks import RANK, WORLD_SIZE
from plumbing.job.seeds import LOADING, seed_all

END = "end"


class ValidationStream:
    length: int | None = None  # a stream's __len__ may be a guess

    def __init__(self, dataset: Any, loading: Loading, name: str) -> None:
        self.loading = loading
        title = f"the {name} stream"
        shards, traits = examine(dataset, title, loading)
        if not shards.can_rewind:
            fail(f"{title} is a generator, which can be read only once; return a list, or an object with an __iter__")
        if isinstance(shards, HuggingFaceShards) and shards.is_interleaved:
            shards.keep_whole("interleave_datasets()")  # each shard would stop or repeat by itself
        if not traits.repeats:
            warn(f"{title} differs each time it is read, so its numbers may vary by chance; seed it")
        if traits.is_empty:
            self.length = 0
        self.shards = shards.for_readers(MOST_PIECES)

        # Ranks can take turns at one shard only if they all see the same examples in it.
        self.sharers = max(1, WORLD_SIZE // self.shards.count) if traits.repeats else 1
        if self.sharers > 1:
            cause = shards.why_whole if shards.count == 1 else f"has {shards.count} shards"
            say_once(f"{title} {cause}, so processes skip each other's examples")

    def first(self, most: int) -> list[Any]:
        return first_examples(self.shards, most)

    def read(self) -> Iterator[Any]:
        group, turn = divmod(RANK, self.sharers)
        own = range(self.shards.count)[group :: -(-WORLD_SIZE // self.sharers)]
        workers = min(self.loading.workers, len(own))
        with readers(partial(self.work, own, max(1, workers), turn), workers, self.loading) as feeds:
            while feeds:
                for feed in list(feeds):
                    loaded = next(feed, END)
                    while loaded is WAITING:  # in a fixed order, so that the sums round alike in every run
                        yield WAITING
                        loaded = next(feed, END)
                    if loaded is END:
                        feeds.remove(feed)
                    else:
                        yield loaded

    def work(self, own: range, readers: int, turn: int, reader: int) -> Generator[Loaded, None, None]:
        for index in own[reader::readers]:
            reading = Reading(self.shards, index, 0)
            for position in count():
                items = reading.take(self.loading.micro_batch_size)
                if not items:
                    break
                if position % self.sharers == turn:
                    number = -2 - position * self.shards.count - index
                    seed_all(self.loading.seed, number, LOADING)
                    yield Loaded(number, len(items), self.loading.collate(items))
