"""Reads a validation set on all ranks at once."""

import copy
import math
import time
from collections.abc import Iterator
from functools import lru_cache, partial

from plumbing.data.sources import MicroBatch, Source, first_examples
from plumbing.job.stopping import Stop
from plumbing.messages import require
from plumbing.ranks import RANK, WORLD_SIZE, max_over_ranks
from plumbing.seeds import SETUP


def in_lockstep(source: Source, stop: Stop, timeout: float) -> Iterator[MicroBatch]:
    """This rank's share of one pass. Fillers give all ranks passes of the same sizes, for a model with a collective."""
    filler = lru_cache(partial(first_examples, source))
    seconds_left = timeout if source.length is None else math.inf  # a stream may be endless
    own = source.read_once()
    while True:
        began = time.monotonic()
        micro = None
        with stop.noting_errors(), stop.unless_signalled():
            micro = next(own, None)
            require(seconds_left > 0, f"the {source.split} stream outlasts --timeout; cut it with take(n)")
        stop.check()
        sizes = max_over_ranks([micro.size if micro and rank == RANK else 0 for rank in range(WORLD_SIZE)])
        if not any(sizes):
            return
        for size in sorted(set(sizes) - {0}):
            if micro and micro.size == size:
                yield micro
            else:
                yield MicroBatch(copy.deepcopy(filler(size)), size, SETUP, source.split, is_filler=True)
        seconds_left -= min(time.monotonic() - began, timeout / 10)  # a longer one may have been suspended
