"""Names an indexed dataset that differs between the ranks, or draws from a generator that the loop cannot seed."""

import gc
import random
import sys
from collections import deque
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from plumbing.data.indexed import Indexed, MicroBatchReader
from plumbing.job.console import warn
from plumbing.job.nested import fingerprint
from plumbing.job.ranks import WORLD_SIZE, from_every_rank
from plumbing.job.seeds import SETUP
from plumbing.job.workers import where_it_is_read

EXAMPLES = 8
SECONDS = 10  # for a worker to read them twice
MOST_OBJECTS = 5000  # searched for generators
GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)


def check_examples(source: Indexed) -> None:
    """A collective. One process that has no workers reads nothing for this: plumbing.verify finds its faults."""
    workers = source.loading.workers
    if WORLD_SIZE == 1 and not (workers and holds_a_generator(source.reader)):
        return
    ranks = from_every_rank(where_it_is_read(source.title, workers, partial(read_twice, source.reader), SECONDS))
    if None in ranks:
        return
    if any(once != again for once, again in ranks):
        warn(
            f"the same example of {source.title} loads differently from the same seed, so the dataset, a transform or "
            "the collate function has a random generator of its own. Loader workers repeat its draws, and a resume is "
            "not exact. Use the global generators, or seed it for each example from random.getrandbits(32)."
        )
    elif any(theirs != ranks[0] for theirs in ranks):
        warn(
            f"{source.title} has other examples on other ranks, so some would be missed and others come twice. Build "
            "the same one on each: sort file lists and sets, seed any shuffle, and do not split it by rank."
        )


def read_twice(reader: MicroBatchReader) -> list[list[int]] | None:
    length = len(reader.dataset)
    indices = range(0, length, length // EXAMPLES + 1)
    with suppress(Exception, SystemExit):  # training will meet it, and say it
        return [[fingerprint(reader[SETUP - index, [index]]) for index in indices] for _ in range(2)]
    return None


def holds_a_generator(reader: MicroBatchReader) -> bool:
    """Within reach of the dataset, its module or the collate function. It runs none of their code."""
    module = sys.modules.get(type(reader.dataset).__module__)
    waiting: deque[Any] = deque([reader.dataset, reader.collate, *(vars(module).values() if module else [])])
    seen = {id(random.random.__self__), id(np.random.rand.__self__), id(torch.default_generator)}  # type: ignore[attr-defined]
    while waiting and len(seen) < MOST_OBJECTS:
        thing = waiting.popleft()
        kind = type(thing)  # isinstance would wake lazy proxies
        is_namespace = issubclass(kind, (type, ModuleType)) or (kind is dict and "__spec__" in thing)
        holds_examples = issubclass(kind, torch.Tensor) or (kind in (list, tuple, dict, set) and len(thing) >= 500)
        if id(thing) in seen or is_namespace or holds_examples:
            continue
        if issubclass(kind, GENERATORS):
            return True
        seen.add(id(thing))
        waiting.extend(gc.get_referents(thing))
    return False
