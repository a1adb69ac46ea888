"""What a stream really does, found out by reading its first examples more than once, where training will read it."""

import io
import math
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from plumbing.data.sources import Loading
from plumbing.data.streams.cursor import Cursor, Mark, checksum, fail_to_read, first_examples
from plumbing.data.streams.libraries import MIXTURES, HuggingFaceShards, WebShards
from plumbing.data.streams.shards import OneShot, OwnShards, Shards, has_state
from plumbing.job.console import fail
from plumbing.job.ranks import from_every_rank
from plumbing.job.seeds import keeping_generators
from plumbing.job.workers import where_it_is_read

BEFORE = 8  # examples to read, at the least, before taking the state
AFTER = 24  # and after it
MOST_SHARDS = 4  # to try, in search of one that is long enough


class Traits(NamedTuple):
    shards: int
    length: int | None  # what its __len__ says
    checksums: list[int]  # of the first examples of a shard; none if the stream is empty
    repeats: bool  # it gives the same examples at every reading
    state_flaw: str  # why its state cannot be used, or nothing


def kind_of(dataset: Any) -> type[Shards]:
    bases = {(base.__module__.split(".")[0], base.__name__) for base in type(dataset).__mro__}
    if ("datasets", "IterableDataset") in bases:
        return HuggingFaceShards
    if bases & {("webdataset", name) for name in ("DataPipeline", *MIXTURES)}:
        return WebShards
    if hasattr(dataset, "shard"):
        return OwnShards
    is_generator = isinstance(dataset, Iterator) and ("torch", "IterableDataset") not in bases
    return OneShot if is_generator and not has_state(dataset) else Shards


def examine(dataset: Any, title: str, loading: Loading, is_training: bool) -> tuple[Shards, Traits]:
    """A collective."""
    shards = kind_of(dataset)(dataset, title, loading, is_training)
    traits = where_it_is_read(title, loading.workers if shards.can_rewind else 0, lambda: probe(shards))
    shards.count = traits.shards
    if not shards.can_rewind:
        first_examples(shards, loading.micro_batch_size)  # a worker will find only what is kept

    ranks = from_every_rank((traits.repeats, traits.shards, traits.checksums))
    repeats = all(repeats_there for repeats_there, _, _ in ranks)
    if any(rank != ranks[0] for rank in ranks) and (repeats or not shards.is_seeded):
        fail(
            f"{title} differs between the processes; build the same one on each, with a seed for any shuffle, "
            "and do not split it by rank: that is done for you"
        )
    return shards, traits._replace(repeats=repeats)


@keeping_generators()
def probe(shards: Shards) -> Traits:
    torch.utils.data._utils.worker._worker_info = None  # or a stream would split itself among workers
    length = None
    try:
        shards.count = shards.find_count()
        with suppress(TypeError, NotImplementedError):
            length = len(shards.dataset) if shards.is_training else None
    except Exception as error:
        fail_to_read(shards.title, error)
    index, (sample, mark) = 0, read_sample(shards, 0)
    for other in range(1, shards.count):
        if len(sample) > AFTER or (sample and other >= MOST_SHARDS):
            break
        found = read_sample(shards, other)
        if len(found[0]) > len(sample):
            index, (sample, mark) = other, found
    again, _ = read_sample(shards, index)
    if sample and not again:
        fail(f"{shards.title} is empty when it is read a second time; let its __iter__ start from the beginning")
    repeats = again == sample and shards.is_seeded
    state_flaw = flaw_of_state(shards, index, mark, sample if repeats else [])
    return Traits(shards.count, length, sample, repeats, state_flaw)


def read_sample(shards: Shards, index: int) -> tuple[list[int], Mark | None]:
    """The first examples' checksums, and a mark among them if the stream has a state."""
    cursor = Cursor(shards, index, 0)
    before = list(map(checksum, cursor.take(math.ceil(BEFORE / shards.block) * shards.block)))
    mark = None
    if has_state(cursor.stream):
        state = cursor.stream.state_dict()
        mark = Mark(len(before), pickle.dumps(state) if is_plain(state) else None)
    return before + list(map(checksum, cursor.take(AFTER))), mark


def flaw_of_state(shards: Shards, index: int, mark: Mark | None, sample: list[int]) -> str:
    if mark is None:
        return "has no state_dict() and load_state_dict()"
    if shards.has_buffer:
        return "leaves its shuffle buffer out of its state"
    if mark.state is None:
        return "has a state that is not made of plain values"
    expected = sample[mark.examples :]
    try:
        resumed = list(map(checksum, Cursor(shards, index, 0, mark).take(len(expected))))
    except SystemExit as error:
        return f"cannot load its own state ({error.__context__!r})"
    return "" if resumed == expected else "leaves something out of its state"


def is_plain(state: Any) -> bool:
    """Could a checkpoint that holds it be opened without running code?"""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # pickling raises many kinds
        return False
    return True
