"""How a user's own stream is split into shards, and how one shard is opened for one epoch."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plumbing.messages import fail
from plumbing.seeds import LOADING, SETUP, seed_all

MOST_PIECES = 64  # of a stream that does not say how many shards it has


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


@dataclass
class Shards:
    """A stream that cannot be split, and the base of those that can. Building one reads nothing."""

    dataset: Any
    split: str
    seed: int
    block: int  # examples that are read under one seed
    count = 1
    has_buffer = False  # for shuffling, which is known to be left out of its state
    is_in_pieces = False  # one for each lane: a piece may be endless, and those behind it would never be read

    def __post_init__(self) -> None:
        self.is_training = self.split == "train"
        self.title = "the training stream" if self.is_training else f"the {self.split} stream"
        self.inspect()

    def inspect(self) -> None:
        """Learns what can be seen without running the stream."""

    def find_count(self) -> int:
        """It may read the stream."""
        return self.count

    def split_as_version_1(self, count: int) -> None:
        """Goes back to the split that an older run began with, which had so many shards."""

    def for_lanes(self, lanes: int) -> "Shards":
        split = copy.copy(self)
        split.count = min(lanes, self.count) if self.is_in_pieces else self.count
        return split

    def name(self, index: int) -> str:
        return self.title if self.count == 1 else f"shard {index} of {self.count} of {self.title}"

    def seed_for(self, number: int) -> None:
        seed_all(self.seed, number, LOADING, "cpu")

    def open(self, index: int, epoch: int) -> Any:
        """A stream of its own, at its start."""
        self.seed_for(SETUP)  # if shard() shuffles, all its calls must agree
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
    """A generator. Its first examples are kept, to be looked at and then trained on."""

    def inspect(self) -> None:
        if not self.is_training:
            fail(
                f"{self.title} is a generator, which can be read only once; "
                "return a list, or an object with an __iter__"
            )
        self.head: list[Any] = []
        self.is_head_whole = False

    def pick(self, index: int, epoch: int) -> Iterator[Any]:
        yield from self.head[:]
        for item in self.dataset:
            if not self.is_head_whole:
                self.head.append(item)
            yield item
