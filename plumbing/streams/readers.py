"""Runs a generator of micro-batches in this process, or in a loader worker of its own."""

import atexit
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from plumbing.loading import Loading
from plumbing.workers import LOADERS, Feed

Work = Callable[[int], Generator[Any, None, None]]  # of the reader's index


class Failure(NamedTuple):
    message: str


class Reported(IterableDataset):
    """Carries a refusal out of the worker, which would otherwise die of it."""

    def __init__(self, work: Callable[[], Iterator[Any]]) -> None:
        self.work = work

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.work()
        except SystemExit as error:
            yield Failure(str(error))


def raising_failures(feed: Feed) -> Iterator[Any]:
    for message in feed:
        if isinstance(message, Failure):
            raise SystemExit(message.message)
        yield message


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
    feeds = [Feed(Reported(partial(work, index)), None, 1, loading.pin, ahead) for index in range(workers)]
    try:
        yield [raising_failures(feed) for feed in feeds]
    finally:
        for feed in feeds:
            close(feed)


def close(feed: Feed) -> None:
    """A loader that stayed in the list would hold files open, and every validation makes new ones."""
    iterator: Any = feed.loaded
    iterator._shutdown_workers()
    LOADERS[:] = [loader for loader in LOADERS if loader._iterator is not iterator]
