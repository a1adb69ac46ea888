"""Waits for micro-batches in a way that turns a loader's error or hang into a stop that saves."""

import time
import traceback
from collections.abc import Iterator
from typing import Any

from plumbing.data.sources import CATCHING_UP, WAITING, Loaded
from plumbing.job.console import say
from plumbing.job.ranks import RANK, WORLD_SIZE, max_over_ranks
from plumbing.job.watchdog import Watchdog, stop_with_error

ENDED = "ended"  # in place of a micro-batch: there are no more, or the run is to stop
FIRST_NOTICE_SECONDS = 10.0  # into the validation of a stream; each later notice waits twice as long


def read_with_care(feed: Iterator[Any], split: str, watchdog: Watchdog) -> Any:
    """The feed's next item, or ENDED."""
    try:
        found = watchdog.unless_stopped(lambda: [next(feed, ENDED)])  # a stalled read must not hold up the save
    except SystemExit as error:
        stop_with_error(str(error.code).removeprefix("error: "))
        return ENDED
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{place.filename}:{place.lineno}"
        stop_with_error(f"reading the {split} set failed at {where}: {type(error).__name__}: {error}")
        return ENDED
    item = found[0] if found else ENDED
    if item == CATCHING_UP:
        watchdog.idle_seconds = 0.0
    elif item is WAITING and watchdog.is_overdue:
        watchdog.give_up_on_loader()
        return ENDED
    return item


def rounds(source: Any, split: str, watchdog: Watchdog) -> Iterator[tuple[Loaded | None, list[int]]]:
    """One pass, in as many rounds on every rank: this rank's micro-batch or None, and each rank's size or 0."""
    feed = source.read()
    began, next_notice = time.monotonic(), FIRST_NOTICE_SECONDS
    while not watchdog.failure and watchdog.stop <= 0:
        item = WAITING
        while not isinstance(item, Loaded) and item != ENDED:
            item = read_with_care(feed, split, watchdog)
        loaded = item if isinstance(item, Loaded) else None

        seconds = time.monotonic() - began if source.length is None else 0
        if seconds > next_notice:
            say(f"the {split} stream has run for {seconds:.0f} s; if it is endless, cut it with take(n)")
            next_notice *= 2
        if seconds > watchdog.timeout:
            stop_with_error(
                f"the {split} stream has not ended within --timeout {watchdog.timeout:g}; "
                "if it is endless, cut it with take(n), and else raise --timeout"
            )
        if watchdog.must_hurry():
            return
        sizes = max_over_ranks(*[loaded.size if loaded and rank == RANK else 0 for rank in range(WORLD_SIZE)])
        if not any(sizes):
            return
        yield loaded, sizes
