"""Lanes: endless rows of examples, which go through the shards side by side.

Micro-batch n takes the next examples of lane n % lanes. No rank or worker enters into that, so any of them can read it.
"""

import io
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from plumbing.data.order import examples_at
from plumbing.data.streams.cursor import START, Cursor, Mark
from plumbing.data.streams.shards import OneShot, Shards
from plumbing.digests import digest
from plumbing.messages import fail

MOST_LANES = 64  # unless a step has more micro-batches. Each lane holds a shard open
LANES_FOR_A_CUT = 8  # and so about the most workers that a process with one micro-batch in a step can use
FEW_SHARDS = 16
TOLERATED = 0.02  # the part of an epoch that may be left for later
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
    checksum: int = 0  # the last example's digest
    mark: Mark = START

    def as_plain_values(self) -> dict[str, Any]:
        """Without a state that a checkpoint could not load without running code."""
        mark = None
        with suppress(pickle.UnpicklingError):
            if self.mark.state is not None:
                file = io.BytesIO()
                torch.save(pickle.loads(self.mark.state), file)  # this job's own bytes, never a file's
                file.seek(0)
                mark = {"examples": self.mark.examples, "state": torch.load(file, weights_only=True)}
        return self._asdict() | {"mark": mark}

    @classmethod
    def from_plain_values(cls, values: dict[str, Any]) -> "Place":
        saved = values["mark"]
        mark = Mark(saved["examples"], pickle.dumps(saved["state"])) if saved else START
        return cls(**values)._replace(mark=mark)


class Lane:
    def __init__(self, shards: Shards, index: int, lanes: int, place: Place, has_exact_state: bool) -> None:
        self.shards = shards
        self.index = index
        self.lanes = lanes
        self.place = place
        self.mark_every = MARK_EVERY if has_exact_state else 0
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
        self.cursor = Cursor(self.shards, shard, visit // count, mark, self.mark_every)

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
            if isinstance(self.shards, OneShot):
                fail(
                    f"{self.shards.title} has ended after {self.cursor.taken:,} examples, and a generator "
                    "cannot start again; return an object whose __iter__ makes the generator, or lower --steps"
                )
            if turn - last_filled > 2 * self.shards.count:  # by then the lane has met every shard
                fail(f"{self.shards.title} gives no more examples; let its __iter__ start it afresh")
            turn += 1
            self.open(turn, START)
        self.place = Place(turn, self.cursor.taken, first_epoch, digest(items[-1], may_move=True), self.cursor.mark)
        return items

    def skip(self, count: int, on_progress: Callable[[], None] = lambda: None) -> None:
        for start in range(0, count, MARK_EVERY):  # not all at once: they are the examples of many ranks
            self.take(min(MARK_EVERY, count - start))
            on_progress()

    def catch_up(self, repeats: bool, on_progress: Callable[[], None]) -> bool:
        """Goes to its place, by the stream's state if that leads there. False if the shard is not as it was."""
        if self.place.mark.state is not None and self.mark_every:
            with suppress(SystemExit):  # the state may be that of other code; a damaged shard fails again below
                if self.read_from(self.place.mark, repeats, on_progress):
                    return True
        return self.read_from(START, repeats, on_progress)

    def read_from(self, mark: Mark, repeats: bool, on_progress: Callable[[], None]) -> bool:
        self.open(self.place.turn, mark)
        items = []
        while self.cursor.taken < self.place.taken:
            items = self.cursor.take(min(self.shards.block, self.place.taken - self.cursor.taken))
            if not items:
                return False
            on_progress()
        if not (repeats and items):
            return True
        return self.place.checksum in (digest(items[-1], may_move=True), digest(items[-1]))  # as older runs have it
