"""What a stream really does, found out by reading its first examples more than once."""

import io
import math
import pickle
from typing import Any, NamedTuple

import torch

from plumbing.data.sources import Loading
from plumbing.data.streams.reading import START, Mark, Reading, checksum, fail_to_read
from plumbing.data.streams.shards import Shards, has_state, kind_of
from plumbing.job.console import fail
from plumbing.job.ranks import from_every_rank
from plumbing.job.seeds import keeping_generators

BEFORE = 8  # examples to read, at the least, before taking the state
AFTER = 24  # and after it
MOST_SHARDS = 4  # to try, in search of one that is long enough


class Sample(NamedTuple):
    shard: int
    before: list[int]  # the examples' checksums
    after: list[int]
    mark: Mark  # between the two
    has_state: bool

    @property
    def checksums(self) -> list[int]:
        return self.before + self.after


class Traits(NamedTuple):
    is_empty: bool
    repeats: bool  # it gives the same examples at every reading
    state_flaw: str  # why its state cannot be used, or nothing


def examine(dataset: Any, title: str, loading: Loading) -> tuple[Shards, Traits]:
    """A collective."""
    with keeping_generators():
        try:
            shards = kind_of(dataset)(dataset, title, loading)
        except Exception as error:
            fail_to_read(title, error)
        sample = find_sample(shards)
        again = read_sample(shards, sample.shard).checksums
        repeats = again == sample.checksums and shards.is_seeded
        state_flaw = flaw_of_state(shards, sample, repeats)
    if sample.checksums and not again:
        fail(f"{title} is empty when it is read a second time; let its __iter__ start from the beginning")

    ranks = from_every_rank((repeats, shards.count, sample.checksums))
    repeats = all(repeats_there for repeats_there, _, _ in ranks)
    if any(rank != ranks[0] for rank in ranks) and (repeats or not shards.is_seeded):
        fail(
            f"{title} differs between the processes; build the same one on each, with a seed for any shuffle, "
            "and do not split it by rank: that is done for you"
        )
    return shards, Traits(not sample.checksums, repeats, state_flaw)


def checksums(reading: Reading, most: int) -> list[int]:
    return [checksum(item) for item in reading.take(most)]


def find_sample(shards: Shards) -> Sample:
    best = read_sample(shards, 0)
    for index in range(1, shards.count):
        if len(best.after) == AFTER or (best.checksums and index >= MOST_SHARDS):
            break
        best = max(best, read_sample(shards, index), key=lambda sample: len(sample.checksums))
    return best


def read_sample(shards: Shards, index: int) -> Sample:
    reading = Reading(shards, index, 0)
    before = checksums(reading, math.ceil(BEFORE / shards.block) * shards.block)
    mark = START
    if has_state(reading.stream) and is_plain(reading.stream.state_dict()):
        mark = Mark(len(before), pickle.dumps(reading.stream.state_dict()))
    return Sample(index, before, checksums(reading, AFTER), mark, has_state(reading.stream))


def flaw_of_state(shards: Shards, sample: Sample, repeats: bool) -> str:
    if not sample.has_state:
        return "has no state_dict() and load_state_dict()"
    if shards.has_buffer:
        return "leaves its shuffle buffer out of its state"
    if sample.mark.state is None:
        return "has a state that is not made of plain values"
    if not repeats or not sample.after:  # there is nothing to compare
        return ""
    try:
        resumed = checksums(Reading(shards, sample.shard, 0, sample.mark), AFTER)
    except SystemExit as error:
        return f"cannot load its own state ({error.__context__!r})"
    return "" if resumed == sample.after else "leaves something out of its state"


def is_plain(state: Any) -> bool:
    """Could a checkpoint that holds it be opened without running code?"""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception:  # pickling raises many kinds
        return False
    return True
