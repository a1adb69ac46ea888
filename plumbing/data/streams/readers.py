"""Runs a generator of micro-batches in this process, or in a loader worker of its own."""

import atexit
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from plumbing.data.sources import Loading
from plumbing.job.workers import Feed, close_loaders

Work = Callable[[int], Generator[Any, None, None]]  # of the reader's index


@contextmanager
def readers(work: Work, workers: int, loading: Loading) -> Iterator[list[Iterator[Any]]]:
    """An iterator for each worker, or one if there are none. Each has a loader to itself, to be asked by itself."""
    if not workers:
        here = work(0)
        atexit.register(here.close)  # an open Parquet file fails if it is closed while Python takes itself apart
        try:
            yield [here]
        finally:
            atexit.unregister(here.close)
            here.close()
        return
    ahead = -(-loading.ahead // workers)
    feeds = [Feed("the stream", partial(work, index), pin=loading.pin, ahead=ahead) for index in range(workers)]
    try:
        yield list(feeds)
    finally:
        close_loaders([feed.loader for feed in feeds])
