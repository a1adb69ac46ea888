"""Runs generators of micro-batches in loader workers, or one in this process, and asks them in turn."""

from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from plumbing.data.sources import WAITING, Loading
from plumbing.job.workers import Feed, close_loaders


def in_turn(title: str, work: Callable, workers: int, loading: Loading, turns: Iterable[int]) -> Generator:
    """For each reader in `turns`, the next micro-batch of `work(reader)`, until all readers have ended."""
    with ExitStack() as stack:
        feeds: dict[int, Any] = {}
        if workers:  # each has a loader to itself, to be asked by itself
            ahead = -(-loading.ahead // workers)
            feeds = {n: Feed(title, partial(work, n), pin=loading.pin, ahead=ahead) for n in range(workers)}
            stack.callback(close_loaders, [feed.loader for feed in feeds.values()])
        else:
            feeds[0] = stack.enter_context(closing(work(0)))
        for reader in turns:
            for loaded in feeds.get(reader, []):
                yield loaded
                if loaded is not WAITING:
                    break
            else:
                feeds.pop(reader, None)
            if not feeds:
                return
