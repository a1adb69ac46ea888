"""How a user's own stream is split into shards, and how one shard is opened for one epoch."""

import copy
import functools
import os
from collections.abc import Iterator
from typing import Any

from plumbing.data.sources import Loading
from plumbing.job.console import fail
from plumbing.job.seeds import LOADING, SETUP, seed_all

MOST_PIECES = 64  # of a stream that does not say how many shards it has
LARGEST_BLOCK = 64


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


class Shards:
    """A stream that cannot be split, and the base of those that can. Building one reads nothing."""

    why_whole = "has no shard(num_shards, index)"
    can_rewind = True
    is_seeded = True
    is_sampled = False  # so that nobody expects each example once
    has_buffer = False  # for shuffling, which is known to be left out of its state
    keeps = True  # what it reads, if it cannot rewind
    is_in_pieces = False  # one for each reader: a piece may be endless, and those behind it would never be read

    def __init__(self, dataset: Any, title: str, loading: Loading, is_training: bool) -> None:
        self.dataset = dataset
        self.title = title  # for messages
        self.is_training = is_training
        self.seed = loading.seed
        # Examples that are read under one seed. More would be cheaper to seed, but wait in memory.
        self.block = min(loading.micro_batch_size, LARGEST_BLOCK)
        self.count = 1
        self.look()

    def look(self) -> None:
        """Learns what can be seen without running the stream."""

    def find_count(self) -> int:
        """It may read the stream."""
        return self.count

    def split_as_version_1(self, count: int) -> None:
        """Goes back to the split that an older run began with, which had so many shards."""

    def keep_whole(self, cause: str) -> None:
        self.count = 1
        self.why_whole = f"cannot be split after {cause}"

    def for_readers(self, readers: int) -> "Shards":
        split = copy.copy(self)
        split.count = min(readers, self.count) if self.is_in_pieces else self.count
        return split

    def name(self, index: int) -> str:
        return self.title if self.count == 1 else f"shard {index} of {self.count} of {self.title}"

    def open(self, index: int, epoch: int) -> Any:
        """A stream of its own, at its start."""
        seed_all(self.seed, SETUP, LOADING)  # if shard() shuffles, all its calls must agree
        stream = self.pick(index, epoch)
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        return stream

    @functools.cached_property
    def first_state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if has_state(self.dataset) else None

    def pick(self, index: int, epoch: int) -> Any:
        state = copy.deepcopy(self.first_state)
        try:
            stream = copy.copy(self.dataset)  # so that reading does not move the original on
        except TypeError:
            stream = self.dataset
        if state is not None:
            stream.load_state_dict(state)
        return stream


class OwnShards(Shards):
    """A stream with a shard method of the user's."""

    why_whole = "has one shard"
    is_in_pieces = True

    def find_count(self) -> int:
        self.count = MOST_PIECES
        return getattr(self.dataset, "num_shards", None) or max(1, sum(map(self.is_filled, range(MOST_PIECES))))

    def is_filled(self, index: int) -> bool:
        try:
            return any(True for _ in self.open(index, 0))
        except IndexError:  # as from a wrapped Hugging Face dataset, past its last file
            return False

    def pick(self, index: int, epoch: int) -> Any:
        piece = super().pick(index, epoch).shard(self.count, index)
        if piece is None:
            fail(f"shard() of {self.title} returned None; let it return the stream of that shard")
        return piece


class OneShot(Shards):
    """A generator. What is read before training starts is kept, to be read again."""

    why_whole = "is a generator"
    can_rewind = False

    def look(self) -> None:
        self.kept: list[Any] = []
        self.pid = os.getpid()  # a forked copy would share its open files and lack its threads, so it must not read

    def pick(self, index: int, epoch: int) -> Iterator[Any]:
        yield from self.kept[:]
        for item in self.dataset if os.getpid() == self.pid else []:
            if self.keeps:
                self.kept.append(item)
            yield item
