"""Lanes: endless rows of examples, which go through the shards side by side.

Micro-batch n takes the next examples of lane n % lanes. No rank or worker enters into that, so any of them can read it.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from plumbing.data.order import examples_at
from plumbing.data.streams.cursor import START, Cursor, Mark, checksum
from plumbing.data.streams.probe import Traits
from plumbing.data.streams.shards import Shards
from plumbing.job.console import fail

MOST_LANES = 64  # unless a step has more micro-batches. Each lane holds a shard open
LANES_FOR_A_CUT = 8  # and so about the most workers that a process with one micro-batch in a step can use
FEW_SHARDS = 16
TOLERATED = 0.02  # the part of an epoch that may be left for later without a warning
MARK_EVERY = 64  # examples between two calls of state_dict(), and so about the most that a resume reads again


def count_lanes(shards: int, cuts: int, has_short_cut: bool = False) -> int:
    """So many that shards of one length end together. With a multiple of `cuts`, each lane stays with one rank."""

    def left_over(lanes: int) -> float:
        """The part that is still unread after one epoch's worth of examples."""
        longer = shards % lanes
        return longer * (1 - longer / lanes) / shards

    wanted = LANES_FOR_A_CUT * cuts / (2 if has_short_cut else 1)  # turns at a short cut even out sooner among fewer
    multiples = range(cuts, min(shards, max(MOST_LANES, cuts)) + 1, cuts)
    even = [lanes for lanes in multiples if left_over(lanes) < TOLERATED]
    if even:
        return min(even, key=lambda lanes: abs(math.log(lanes / wanted)))
    if shards <= FEW_SHARDS:  # ranks may have to share lanes, which costs only time
        return shards
    return min(multiples, key=left_over, default=max(lanes for lanes in range(1, shards + 1) if cuts % lanes == 0))


class Place(NamedTuple):
    """Where a lane stands."""

    turn: int = 0  # how many shards the lane has finished
    taken: int = 0  # examples of the present one
    first_epoch: int = 0  # examples of the first epoch that the lane has given
    checksum: int = 0  # of the last example
    mark: Mark = START


class Lane:
    def __init__(self, shards: Shards, traits: Traits, index: int, lanes: int, place: Place) -> None:
        self.shards = shards
        self.traits = traits
        self.index = index
        self.lanes = lanes
        self.place = place
        self.has_changed = False  # it did not find its last example where it had left it
        self.open(place.turn, START)

    def open(self, turn: int, mark: Mark) -> None:
        """The lanes take the shards of all epochs in turn, in a shuffled order.

        The shift brings every lane to every shard, so that a short shard is read no more often than a long one.
        """
        count = self.shards.count
        visit = turn * self.lanes + self.index
        shift = visit // math.lcm(count, self.lanes)
        position = turn // count * count + (visit + shift) % count
        (shard,) = examples_at(self.shards.seed, count, position, 1)
        mark_every = 0 if self.traits.state_flaw else MARK_EVERY
        self.cursor = Cursor(self.shards, shard, visit // count, mark, mark_every)

    def take(self, count: int) -> list[Any]:
        items: list[Any] = []
        turn, first_epoch = self.place.turn, self.place.first_epoch
        last_filled = turn
        while True:
            part = self.cursor.take(count - len(items))
            items += part
            if self.cursor.epoch == 0:
                first_epoch += len(part)
            if len(items) == count:
                break
            if part:
                last_filled = turn
            if not self.shards.can_rewind:
                fail(
                    f"{self.shards.title} has ended after {self.cursor.taken:,} examples, and a generator cannot "
                    "start again; return an object whose __iter__ makes the generator, or lower --steps"
                )
            if turn - last_filled > 2 * self.shards.count:  # by then the lane has met every shard
                fail(f"{self.shards.title} gives no more examples; let its __iter__ start from the beginning")
            turn += 1
            self.open(turn, START)
        self.place = Place(turn, self.cursor.taken, first_epoch, checksum(items[-1]), self.cursor.mark)
        return items

    def skip(self, count: int) -> None:
        for start in range(0, count, MARK_EVERY):  # not all at once: they are the examples of many ranks
            self.take(min(MARK_EVERY, count - start))

    def catch_up(self) -> Iterator[float]:
        """Goes to its place, by the stream's state if that leads there. Yields how far it has come."""
        if self.place.mark.state is not None and not self.traits.state_flaw:
            with suppress(SystemExit):  # the state may be that of other code; a damaged shard fails again below
                yield from self.read_from(self.place.mark)
                if not self.has_changed:
                    return
        yield from self.read_from(START)

    def read_from(self, mark: Mark) -> Iterator[float]:
        self.open(self.place.turn, mark)
        last = self.place.checksum
        while self.cursor.taken < self.place.taken:
            items = self.cursor.take(min(self.shards.block, self.place.taken - self.cursor.taken))
            if not items:
                break
            if self.cursor.taken == self.place.taken:
                last = checksum(items[-1])
            yield self.cursor.taken / self.place.taken
        is_same = self.cursor.taken == self.place.taken and last == self.place.checksum
        self.has_changed = self.traits.repeats and not is_same
