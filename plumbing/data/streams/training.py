"""A stream as the training set: who reads which micro-batch, and what a checkpoint holds of it."""

import pickle
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from log_utils import Record
from plumbing.data.sources import CATCHING_UP, WAITING, Loaded, Loading
from plumbing.data.streams.lanes import Lane, Place, count_lanes
from plumbing.data.streams.probe import examine, is_plain
from plumbing.data.streams.readers import readers
from plumbing.data.streams.reading import START, Mark, first_examples
from plumbing.data.streams.shards import OneShot
from plumbing.job.console import fail, say, say_from_any_rank, say_once, warn
from plumbing.job.ranks import RANK, WORLD_SIZE, from_every_rank
from plumbing.job.seeds import LOADING, seed_all

TITLE = "the training stream"
SECONDS_BETWEEN_SIGNS = 0.2  # of life, from a reader that is catching up
SECONDS_BETWEEN_LINES = 5.0  # about its progress


class Arrived(NamedTuple):
    """A reader has caught up."""

    changed: list[str]  # the shards that are not as they were


class Plan:
    """Which of this rank's readers takes which micro-batch. It decides the speed, and never the examples."""

    def __init__(self, loading: Loading, lanes: int, first: int, steps: int, workers: int, take_turns: bool) -> None:
        self.cuts = loading.cuts
        self.lanes = lanes
        self.numbers = range(first, first + steps * len(self.cuts))
        self.own = self.lanes_of(RANK)
        self.take_turns = take_turns  # at the one lane
        self.workers = workers if take_turns else min(workers, len(self.own))
        self.readers = max(1, self.workers)

    def lanes_of(self, rank: int) -> list[int]:
        starts = self.numbers[:: len(self.cuts)][: self.lanes]  # after so many steps, the pattern repeats
        cuts = range(rank, len(self.cuts), WORLD_SIZE)
        return list(dict.fromkeys((start + cut) % self.lanes for start in starts for cut in cuts))

    def lanes_for(self, reader: int) -> list[int]:
        return self.own if self.take_turns else self.own[reader :: self.readers]

    def __iter__(self) -> Iterator[tuple[int, int, int | None]]:
        """Each micro-batch's number, size and reader, which is None for those of other ranks."""
        reader_of = {lane: index % self.readers for index, lane in enumerate(self.own)}
        turn = 0
        for number in self.numbers:
            cut = (number - self.numbers.start) % len(self.cuts)
            reader = None
            if cut % WORLD_SIZE == RANK:
                reader = turn % self.readers if self.take_turns else reader_of[number % self.lanes]
                turn += 1
            yield number, len(self.cuts[cut]), reader


class TrainingStream:
    def __init__(self, dataset: Any, loading: Loading) -> None:
        self.loading = loading
        self.shards, self.traits = examine(dataset, TITLE, loading)
        if self.traits.is_empty:
            fail(f"{TITLE} is empty; check its files and its filters")
        self.length: int | None = None
        with suppress(TypeError, NotImplementedError):
            self.length = len(dataset) or None
        self.lanes = count_lanes(self.shards.count, len(loading.cuts))
        self.places: dict[int, Place] = {}  # after the micro-batches that were trained on
        self.has_changed = False  # since the run began; then its epochs cannot be counted

    def first(self, most: int) -> list[Any]:
        return first_examples(self.shards, most)

    def read(self, micro_batches: int, examples: int, steps: int) -> Iterator[Any]:
        workers = self.loading.workers if self.shards.can_rewind else 0  # a forked generator shares its open files
        take_turns = self.shards.count == 1 and self.traits.repeats
        plan = Plan(self.loading, self.lanes, micro_batches, steps, workers, take_turns)
        if not plan.own:
            return
        self.say_what_it_costs(plan)
        if isinstance(self.shards, OneShot):
            self.shards.keeps = False
        with readers(partial(self.work, plan, dict(self.places)), plan.workers, self.loading) as feeds:
            if self.places:
                yield from self.wait_for_arrival(feeds)
            for _, _, reader in plan:
                if reader is not None:
                    loaded = next(feeds[reader])
                    while loaded is WAITING:
                        yield WAITING
                        loaded = next(feeds[reader])
                    yield loaded

    def work(self, plan: Plan, places: dict[int, Place], reader: int) -> Generator[Any, None, None]:
        """What one reader does."""
        shards = self.shards.for_readers(self.lanes)
        lanes = {
            index: Lane(shards, self.traits, index, self.lanes, places.get(index, Place()))
            for index in plan.lanes_for(reader)
        }
        if places:
            yield from catch_up(list(lanes.values()))
        passed: Counter[int] = Counter()  # in each lane, the examples that others have taken since this reader did
        for number, size, taker in plan:
            index = number % self.lanes
            if taker != reader:
                passed[index] += size
                continue
            lane = lanes[index]
            lane.skip(passed.pop(index, 0))
            items = lane.take(size)
            seed_all(self.loading.seed, number, LOADING)
            yield Loaded(number, size, self.loading.collate(items), lane.place)

    def wait_for_arrival(self, feeds: list[Iterator[Any]]) -> Iterator[Any]:
        """Asks the readers in turn: one that nobody listens to would soon stand still."""
        progress = dict.fromkeys(feeds, 0.0)
        next_line = 0.0
        while progress:
            has_moved = False
            for feed in list(progress):
                message = next(feed)
                if isinstance(message, Arrived):
                    del progress[feed]
                    self.note_changes(message.changed)
                elif message is not WAITING:
                    progress[feed] = message
                    has_moved = True
            if has_moved and time.monotonic() >= next_line:
                next_line = time.monotonic() + SECONDS_BETWEEN_LINES
                say(f"reading {TITLE} up to its place: {min(progress.values()):.0%}")
            if progress:
                yield CATCHING_UP if has_moved else WAITING

    def note_changes(self, changed: list[str]) -> None:
        if changed and not self.has_changed:
            say_from_any_rank(
                f"warning: {changed[0]} does not give what it gave before the checkpoint; "
                "the run goes on, but may repeat or skip examples"
            )
        self.has_changed |= bool(changed)

    def say_what_it_costs(self, plan: Plan) -> None:
        shards = self.shards
        if not self.traits.repeats:
            warn(
                f"{TITLE} differs each time it is read, so a rerun will differ, and a resume or a second process "
                "may repeat or skip examples; seed it, and leave augmentation to the collate function"
            )
        if self.traits.state_flaw:
            what = "it" if shards.count == 1 else "each open shard"
            say_once(f"{TITLE} {self.traits.state_flaw}, so a resume reads {what} again up to its place")

        is_shared = sum(len(plan.lanes_of(rank)) for rank in range(WORLD_SIZE)) > self.lanes
        if shards.count == 1 and (is_shared or plan.workers > 1):
            say_once(f"{TITLE} {shards.why_whole}, so each reader goes through all of it and keeps its share")
        elif is_shared:
            say_once(f"{TITLE} is read in {self.lanes} lanes, so processes share them and skip each other's examples")
        if plan.workers < self.loading.workers:
            cause = shards.why_whole if shards.count == 1 else f"is read in {self.lanes} lanes"
            say_once(f"{TITLE} {cause}, so this process uses {plan.workers} of its {self.loading.workers} workers")

    def trained_on(self, loaded: Loaded) -> None:
        self.places[loaded.number % self.lanes] = loaded.place

    def gather(self, places: dict[int, Place]) -> list[Place]:
        """Each lane's latest place, whichever rank has it. A collective."""
        ranks = from_every_rank((places, self.has_changed))
        self.has_changed = any(has_changed for _, has_changed in ranks)
        return [
            max((theirs.get(lane, Place()) for theirs, _ in ranks), key=lambda place: (place.turn, place.taken))
            for lane in range(self.lanes)
        ]

    def epoch(self, examples: int) -> float | None:
        """Without a __len__, the length is known once every lane has left the first epoch."""
        places = self.gather({lane: place._replace(mark=START) for lane, place in self.places.items()})
        if self.has_changed:
            return None
        count = self.shards.for_readers(self.lanes).count
        counted = sum(place.first_epoch for place in places)
        if all(place.turn * self.lanes + lane >= count for lane, place in enumerate(places)):
            return examples / counted if counted else None
        if examples - counted > max(counted / 2, self.loading.batch_size * self.lanes):
            warn(
                f"the shards of {TITLE} are so few or so unequal that some are read again before others have ended; "
                "it evens out over several epochs, or with more shards of one length"
            )
        return examples / self.length if self.length else None

    def state_dict(self) -> Record:
        lanes = [as_plain_values(place) for place in self.gather(self.places)]
        return {
            "shards": self.shards.count,
            "block": self.shards.block,
            "has_changed": self.has_changed,
            "lanes": lanes,
        }

    def load_state_dict(self, state: Record) -> None:
        self.has_changed = state["has_changed"]
        if state["shards"] != self.shards.count:
            warn(
                f"{TITLE} had {state['shards']} shards and now has {self.shards.count}, so it starts from its beginning"
            )
            self.has_changed = True
            return
        self.shards.block = state["block"]
        self.lanes = len(state["lanes"])
        self.places = {index: from_plain_values(lane) for index, lane in enumerate(state["lanes"])}


def catch_up(lanes: list[Lane]) -> Iterator[float | Arrived]:
    """Yields the fraction that is done, a few times a second."""
    next_sign = time.monotonic() + SECONDS_BETWEEN_SIGNS
    for done, lane in enumerate(lanes):
        for fraction in lane.catch_up():
            if time.monotonic() >= next_sign:
                yield (done + fraction) / len(lanes)
                next_sign = time.monotonic() + SECONDS_BETWEEN_SIGNS
    yield Arrived([lane.shards.name(lane.reading.index) for lane in lanes if lane.has_changed])


def as_plain_values(place: Place) -> Record:
    values = place._asdict() | {"mark": None}
    if place.mark.state is not None:
        state = pickle.loads(place.mark.state)  # this job's own bytes, never a file's
        if is_plain(state):
            values["mark"] = {"examples": place.mark.examples, "state": state}
    return values


def from_plain_values(values: Record) -> Place:
    saved = values["mark"]
    mark = Mark(saved["examples"], pickle.dumps(saved["state"])) if saved else START
    return Place(values["turn"], values["taken"], values["first_epoch"], values["checksum"], mark)
