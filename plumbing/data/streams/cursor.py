"""Reading one shard, so that its examples are the same whoever reads it and wherever that reader began."""

import pickle
import traceback
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch.utils.data._utils import worker

from plumbing.data.streams.shards import Shards
from plumbing.job.console import briefly, fail
from plumbing.job.nested import fingerprint
from plumbing.job.seeds import LOADING, keeping_generators, seed_all

ADDRESSES = ("__url__", "__local_path__")  # WebDataset's; a folder that has moved holds the same data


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
                self.read_block()
            part = self.block[: most - len(items)]
            del self.block[: len(part)]
            self.taken += len(part)
            items += part
        return items

    def read_block(self) -> None:
        # Inside a loader worker, a stream would split itself a second time, or shuffle with another seed.
        worker_info, worker._worker_info = worker._worker_info, None
        try:
            self.block = self.next_block()
        except Exception as error:
            fail_to_read(f"{self.shards.name(self.index)} past example {self.taken:,}", error)
        finally:
            worker._worker_info = worker_info
        self.has_ended = len(self.block) < self.shards.block

    def next_block(self) -> list[Any]:
        if self.items is None:
            self.stream = self.shards.open(self.index, self.epoch)
            if self.mark.state is not None:
                self.stream.load_state_dict(pickle.loads(self.mark.state))
        elif self.mark_every and self.taken - self.mark.examples >= self.mark_every:
            self.mark = Mark(self.taken, pickle.dumps(self.stream.state_dict()))
        seed_all(self.shards.seed, self.first_seed + self.taken // self.shards.block, LOADING)
        if self.items is None:
            self.items = (item for item in self.stream)  # islice would start a stream that is its own iterator again
        return list(islice(self.items, self.shards.block))


def fail_to_read(what: str, error: Exception) -> NoReturn:
    cause = briefly(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).parent == Path(__file__).parents[3]:  # the user's own code
            cause += f", at {Path(frame.filename).name}:{frame.lineno}"
            break
    fail(f"cannot read {what} ({cause}); mend it, and run the command again")


@keeping_generators()
def first_examples(shards: Shards, most: int) -> list[Any]:
    items: list[Any] = []
    for index in range(shards.count):
        items += Cursor(shards, index, 0).take(most - len(items))
        if len(items) == most:
            break
    return items


def checksum(item: Any) -> int:
    """Enough to know an example again, and cheap enough for every micro-batch."""
    if isinstance(item, str):
        return zlib.crc32(item.encode(errors="replace"))
    if isinstance(item, (int, float)):
        return zlib.crc32(repr(item).encode())
    if isinstance(item, (dict, Mapping)):
        parts = [value for key, value in item.items() if key not in ADDRESSES]
    elif isinstance(item, (list, tuple)):
        parts = [len(item), *item[:: len(item) // 8 + 1]]
    else:
        return fingerprint(item)
    total = 0
    for part in parts:
        total = zlib.crc32(checksum(part).to_bytes(4), total)
    return total
