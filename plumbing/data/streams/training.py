"""A stream as the training set: who reads which micro-batch, and what a checkpoint holds of it."""

import math
import mmap
import pickle
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

from log_utils import Record
from plumbing.data.sources import CATCHING_UP, WAITING, Loaded, Loading
from plumbing.data.streams.cursor import START, Mark, first_examples
from plumbing.data.streams.lanes import TOLERATED, Lane, Place, count_lanes
from plumbing.data.streams.probe import examine, is_plain
from plumbing.data.streams.readers import in_turn
from plumbing.job.console import fail, say, say_from_any_rank, say_once, warn
from plumbing.job.ranks import RANK, WORLD_SIZE, from_every_rank
from plumbing.job.seeds import LOADING, seed_all

TITLE = "the training stream"
VERSION = 2  # of the order. In 1, the lanes did not take turns at a short micro-batch, and fewer streams were split
SECONDS_BETWEEN_LINES = 5.0  # about the way to the place


class Plan:
    """Which of this rank's readers takes which micro-batch. It decides the speed, and never the examples."""

    def __init__(self, loading: Loading, lanes: int, first: int, steps: int, workers: int, take_turns: bool) -> None:
        self.cuts = len(loading.cuts)
        self.lanes = lanes
        self.numbers = range(first, first + steps * self.cuts)
        self.own = self.lanes_of(RANK)
        self.take_turns = take_turns  # at the one lane
        self.workers = workers if take_turns else min(workers, len(self.own))
        self.readers = max(1, self.workers)

    def lanes_of(self, rank: int) -> list[int]:
        starts = self.numbers[:: self.cuts][: self.lanes]  # after so many steps, the pattern repeats
        cuts = range(rank, self.cuts, WORLD_SIZE)
        return list(dict.fromkeys((start + cut) % self.lanes for start in starts for cut in cuts))

    def __iter__(self) -> Iterator[tuple[int, int, int | None]]:
        """Each micro-batch's number, place in its step and reader, which is None for those of other ranks."""
        reader_of = {lane: index % self.readers for index, lane in enumerate(self.own)}
        turn = 0
        for number in self.numbers:
            cut, reader = (number - self.numbers.start) % self.cuts, None
            if cut % WORLD_SIZE == RANK:
                reader = turn % self.readers if self.take_turns else reader_of[number % self.lanes]
                turn += 1
            yield number, cut, reader


class TrainingStream:
    def __init__(self, dataset: Any, loading: Loading) -> None:
        self.loading = loading
        self.shards, self.traits = examine(dataset, TITLE, loading, is_training=True)
        if not self.traits.checksums:
            fail(f"{TITLE} is empty; check its files and its filters")
        self.length = self.traits.length or None
        self.version = VERSION
        self.lanes = count_lanes(self.shards.count, len(loading.cuts), len(set(map(len, loading.cuts))) > 1)
        self.places: dict[int, Place] = {}  # after the micro-batches that were trained on
        self.has_changed = False  # since the run began; then its epochs cannot be counted

    def first(self, most: int) -> list[Any]:
        return first_examples(self.shards, most)

    def read(self, micro_batches: int, examples: int, steps: int) -> Generator:
        workers = self.loading.workers if self.shards.can_rewind else 0
        take_turns = self.shards.count == 1 and self.traits.repeats
        plan = Plan(self.loading, self.lanes, micro_batches, steps, workers, take_turns)
        if not plan.own:
            return
        self.say_what_it_costs(plan)
        self.shards.keeps = False
        progress = memoryview(mmap.mmap(-1, 8 * plan.readers)).cast("d")  # shared: each reader's way to its place
        work = partial(self.work, plan, dict(self.places), progress)
        turns = chain(range(plan.readers), (reader for _, _, reader in plan if reader is not None))
        done, next_line = 0.0, time.monotonic() + SECONDS_BETWEEN_LINES / 5
        with closing(in_turn(TITLE, work, plan.workers, self.loading, turns)) as messages:
            for message in messages:
                if isinstance(message, list):
                    self.note_changes(message)
                elif message is WAITING and sum(progress) != done:
                    done = sum(progress)
                    if time.monotonic() >= next_line:
                        say(f"reading {TITLE} up to its place: {done / plan.readers:.0%}")
                        next_line = time.monotonic() + SECONDS_BETWEEN_LINES
                    yield CATCHING_UP
                else:
                    yield message

    def work(self, plan: Plan, places: dict[int, Place], progress: Any, reader: int) -> Generator:
        """One reader goes to its place, lists the shards that are not as they were, and then reads."""
        shards = self.shards.for_readers(self.lanes)
        own = plan.own if plan.take_turns else plan.own[reader :: plan.readers]
        lanes = {index: Lane(shards, self.traits, index, self.lanes, places.get(index, Place())) for index in own}
        for done, lane in enumerate(lanes.values()):
            for fraction in lane.catch_up():
                progress[reader] = (done + fraction) / len(lanes)
                if not plan.workers:
                    yield WAITING
        yield [shards.name(lane.cursor.index) for lane in lanes.values() if lane.has_changed]
        passed: Counter[int] = Counter()  # in each lane, the examples that others have taken since this reader did
        for number, cut, taker in plan:
            # The short micro-batch moves through the step, or the same lanes would always get it.
            shift = (number - cut) // math.lcm(self.lanes, plan.cuts) % math.gcd(self.lanes, plan.cuts)
            size = len(self.loading.cuts[cut if self.version == 1 else cut - shift])
            index = number % self.lanes
            if taker != reader:
                passed[index] += size
                continue
            lanes[index].skip(passed.pop(index, 0))
            items = lanes[index].take(size)
            seed_all(self.loading.seed, number, LOADING)
            yield Loaded(number, size, self.loading.collate(items), lanes[index].place)

    def note_changes(self, changed: list[str]) -> None:
        if changed and not self.has_changed:
            self.has_changed = True
            risk = "the run goes on, but may repeat or skip examples"
            say_from_any_rank(f"warning: {changed[0]} does not give what it gave before the checkpoint; {risk}")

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
        """Until every example has come once, it counts none twice, and needs a __len__. A collective."""
        places = self.gather({lane: place._replace(mark=START) for lane, place in self.places.items()})
        shares = [place.first_epoch for place in places]
        if self.has_changed or not any(shares):
            return None
        count = self.shards.for_readers(self.lanes).count
        ended = [share for lane, share in enumerate(shares) if places[lane].turn * self.lanes + lane >= count]
        if ended and not self.shards.is_sampled:
            self.warn_of_repeats(examples, sum(shares), ended)
        if len(ended) == self.lanes:
            return examples / sum(shares)
        return sum(shares) / self.length if self.length else None

    def warn_of_repeats(self, examples: int, different: int, ended: list[int]) -> None:
        """`ended` has the first epoch's examples in each lane that has come to its end."""
        count, lanes, unended = self.shards.count, self.lanes, self.lanes - len(ended)
        even_share = (different - sum(ended)) / unended if unended else different / lanes
        length = lanes * max(even_share, sum(ended) / len(ended))  # as far as can be told
        if sum(max(0, even_share - share) for share in ended) > TOLERATED * length:
            cause = "do not divide evenly among" if count % lanes else "differ in length, and are read in"
            cause += f" {lanes} lanes; write a multiple of {lanes} shards of one length"
        elif min(examples, length) - different > TOLERATED * length:
            cause = f"are too short for whole micro-batches in {lanes} lanes; write fewer shards"
        else:
            return
        warn(f"an epoch misses over 2% of {TITLE}: its {count} shards {cause}, or load it without streaming")

    def state_dict(self) -> Record:
        lanes = [as_plain_values(place) for place in self.gather(self.places)]
        split = {"version": self.version, "shards": self.shards.count, "block": self.shards.block}
        return split | {"has_changed": self.has_changed, "lanes": lanes}

    def load_state_dict(self, state: Record) -> None:
        version, count = state.get("version", 1), state["shards"]
        if version == 1:
            self.shards.split_as_version_1(count)
        self.has_changed = state["has_changed"] or count != self.shards.count
        if count != self.shards.count:
            warn(f"{TITLE} had {count} shards and now has {self.shards.count}, so it starts from its beginning")
            return
        self.version, self.shards.block = version, state["block"]
        self.lanes = len(state["lanes"])
        self.places = {index: from_plain_values(lane) for index, lane in enumerate(state["lanes"])}
        if version == 1 and self.loading.batch_size % self.loading.micro_batch_size and self.lanes > 1:
            warn("in this older run, some lanes may fall behind; give a --micro-batch-size that divides --batch-size")


def as_plain_values(place: Place) -> Record:
    state = place.mark.state and pickle.loads(place.mark.state)  # this job's own bytes, never a file's
    is_kept = place.mark.state and is_plain(state)
    return place._asdict() | {"mark": {"examples": place.mark.examples, "state": state} if is_kept else None}


def from_plain_values(values: Record) -> Place:
    saved = values["mark"]
    mark = Mark(saved["examples"], pickle.dumps(saved["state"])) if saved else START
    return Place(values["turn"], values["taken"], values["first_epoch"], values["checksum"], mark)
