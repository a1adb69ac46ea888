"""Reading one shard, so that its examples are the same whoever reads it and wherever that reader began."""

import pickle
import traceback
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from plumbing.data.streams.shards import OneShot, Shards, has_state


class Mark(NamedTuple):
    """A point at which a shard can be entered."""

    examples: int = 0  # before it
    state: bytes | None = None  # pickled, since a stream may go on changing what state_dict() has returned


START = Mark()


class Cursor:
    """One pass through one shard.

    A stream may draw from the global generators, which other shards and the model draw from too.
    So it is read in blocks, each under a seed that follows from its place.
    """

    def __init__(self, shards: Shards, index: int, epoch: int, mark: Mark = START, mark_every: int = 0) -> None:
        self.shards = shards
        self.index = index
        self.epoch = epoch
        self.mark = mark
        self.mark_every = mark_every  # examples, at the least; 0: no marks
        self.taken = mark.examples
        self.first_seed = zlib.crc32(f"{shards.title} {epoch} {index}".encode())
        self.items: Iterator[Any] | None = None
        self.block: list[Any] = []
        self.has_ended = False

    def take(self, most: int) -> list[Any]:
        """Fewer only at the shard's end."""
        items: list[Any] = []
        while len(items) < most and (self.block or not self.has_ended):
            if not self.block:
                try:
                    self.block = self.next_block()
                except Exception as error:
                    raise unreadable(f"{self.shards.name(self.index)} past example {self.taken:,}", error) from error
                self.has_ended = len(self.block) < self.shards.block
            part = self.block[: most - len(items)]
            del self.block[: len(part)]
            self.taken += len(part)
            items += part
        return items

    def next_block(self) -> list[Any]:
        if self.items is None:
            self.stream = self.shards.open(self.index, self.epoch)
            if self.mark.state is not None:
                self.stream.load_state_dict(pickle.loads(self.mark.state))
        elif 0 < self.mark_every <= self.taken - self.mark.examples and has_state(self.stream):
            with suppress(pickle.PicklingError, TypeError, AttributeError):  # a resume then starts further back
                self.mark = Mark(self.taken, pickle.dumps(self.stream.state_dict()))
        self.shards.seed_for(self.first_seed + self.taken // self.shards.block)
        if self.items is None:
            self.items = (item for item in self.stream)  # islice would start a stream that is its own iterator again
        return list(islice(self.items, self.shards.block))


def unreadable(what: str, error: Exception) -> SystemExit:
    first_line = str(error).partition("\n")[0][:200]
    cause = f"{type(error).__name__}: {first_line}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).parent == Path(__file__).parents[3]:  # the user's own code
            cause += f", at {Path(frame.filename).name}:{frame.lineno}"
            break
    return SystemExit(f"error: cannot read {what} ({cause}); mend it, and run the command again")


def first_examples(shards: Shards, most: int) -> list[Any]:
    if isinstance(shards, OneShot) and shards.is_head_whole:
        return shards.head[:most]
    items: list[Any] = []
    for index in range(shards.count):
        items += Cursor(shards, index, 0).take(most - len(items))
        if len(items) == most:
            break
    return items
