"""What train.py reads a stream through: this rank's micro-batches, and the run's place for a checkpoint."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import torch.distributed as dist

from log_utils import hide_secrets, printable
from plumbing.data.sources import PROBED, MicroBatch, Reading, deliver
from plumbing.data.streams.checks import examine, is_same_everywhere
from plumbing.data.streams.cursor import START, Cursor, first_examples
from plumbing.data.streams.lanes import Lane, Place, count_lanes
from plumbing.data.streams.libraries import kind_of
from plumbing.data.streams.plan import Plan
from plumbing.data.streams.shards import MOST_PIECES, OneShot
from plumbing.data.streams.workers import Worker
from plumbing.job.signals import signals_held
from plumbing.messages import fail, say
from plumbing.seeds import SETUP

# Of the order. In 1, the lanes did not take turns at a short micro-batch, and fewer streams were split.
# In 2, --epochs was read in lanes too.
VERSION = 3
LARGEST_BLOCK = 64  # more would be cheaper to seed, but wait in memory
LONG_WAY = 10_000  # examples to read again at a resume, which are worth a line


class Stream:
    """Building one is a collective, and so are `epoch` and `state_dict`."""

    def __init__(
        self,
        cfg: Reading,
        dataset: Any,
        split: str,
        collate: Callable[[list[Any]], Any],
        on_progress: Callable[[], None],
    ) -> None:
        batch_size, micro_batch_size = cfg.batch_size, cfg.micro_batch_size
        block = min(micro_batch_size, LARGEST_BLOCK)
        self.shards = shards = kind_of(dataset)(dataset, split, cfg.seed, block)
        if hasattr(dataset, "set_step"):
            fail(
                f"{shards.title} is read ahead of the steps, so its set_step cannot be called; "
                "remove it, or use an indexed dataset"
            )
        self.cfg = cfg
        self.split = split
        self.collate = collate
        self.on_progress = on_progress
        self.micro_batch_size = micro_batch_size
        self.whole_epochs = bool(cfg.epochs)
        self.workers = 0 if isinstance(shards, OneShot) else cfg.workers  # a fork would lack a generator's threads
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

        self.traits = self.where_it_is_read(partial(examine, shards))
        shards.count = self.traits.shards
        if isinstance(shards, OneShot):
            first_examples(shards, micro_batch_size)
            shards.is_head_whole = True
        ranks = self.from_every_rank(self.traits)
        if not is_same_everywhere(shards, ranks):
            fail(
                f"{shards.title} differs between the processes; build the same one on each, "
                "with a seed for any shuffle, and do not split it by rank: that is done for you"
            )
        self.repeats = all(None not in traits.columns for traits in ranks)  # or it has randomness of its own
        self.length = (self.traits.length or None) if self.traits.columns else 0

        # Several lanes would not end an epoch together, unless the shards were of one length.
        cuts = -(-batch_size // micro_batch_size)
        has_short_cut = cuts > 1 and batch_size % micro_batch_size > 0
        lanes = 1 if self.whole_epochs else count_lanes(shards.count, cuts, has_short_cut)
        self.version = VERSION
        self.places = [Place()] * lanes  # after the micro-batches that were trained on, as far as this rank knows
        self.behind: Counter[int] = Counter()  # in each lane, the examples that other ranks have taken since
        self.examples = self.micro_batches = 0
        self.waited = 0.0  # seconds
        self.plan: Plan | None = None
        self.feed: Generator | None = None
        self.ready: list[tuple[Any, Place]] = []  # this rank's batches of the next step, and the places after them

    # Training

    def take(self, step: int, batch_size: int) -> list[MicroBatch]:
        """This rank's micro-batches of the next global batch."""
        requests = self.fill(batch_size).step_at(self.micro_batches)
        began = time.perf_counter()
        micro_batches = []
        for request in requests:
            self.behind[request.lane] += request.size
            if request.reader is not None:
                batch, self.places[request.lane] = self.ready.pop(0)
                self.behind[request.lane] = 0
                micro_batches.append(deliver(self.cfg.device, self.split, batch, request.size, request.number))
        self.examples += batch_size
        self.micro_batches = requests[-1].number + 1
        self.waited += time.perf_counter() - began
        return micro_batches

    def read_ahead(self, step: int, batch_size: int) -> None:
        """Meets an error between two steps, where the run can be saved. Only `take` pays for another batch size."""
        self.fill(self.plan.batch_size if self.plan else batch_size)

    def fill(self, batch_size: int) -> Plan:
        began = time.perf_counter()
        plan = self.plan if self.plan and self.plan.batch_size == batch_size else self.start(batch_size)
        self.ready += islice(self.feed or [], len(plan.own_cuts) - len(self.ready))
        self.waited += time.perf_counter() - began
        return plan

    def start(self, batch_size: int) -> Plan:
        if self.plan and isinstance(self.shards, OneShot):
            fail(
                f"{self.shards.title} is a generator, which cannot go back when the batch size changes; "
                "return an object whose __iter__ makes the generator"
            )
        self.close()
        lanes = len(self.places)
        workers = self.workers if self.repeats or lanes > 1 else min(self.workers, 1)  # all must see the same examples
        plan = Plan(batch_size, self.micro_batch_size, lanes, self.version, self.rank, self.ranks, workers)
        work = partial(self.read_lanes, plan, self.micro_batches, self.places.copy(), self.behind.copy())
        turns = (request.reader for request in plan.requests_from(self.micro_batches) if request.reader is not None)
        self.feed = self.in_turn(work, plan.workers, turns, ahead=-(-len(plan.own_cuts) // plan.readers))
        self.plan = plan
        return plan

    def read_lanes(
        self, plan: Plan, first: int, places: list[Place], behind: Counter[int], reader: int, on_progress: Callable
    ) -> Iterator[tuple[Any, Place]]:
        """One reader goes to its places, and then reads its micro-batches."""
        shards = self.shards.for_lanes(plan.lanes)
        lanes = {}
        for index in plan.lanes_of(reader):
            lanes[index] = lane = Lane(shards, index, plan.lanes, places[index], self.traits.has_exact_state)
            if not lane.catch_up(self.repeats, on_progress):
                name = shards.name(lane.cursor.index)
                news = f"example {lane.place.taken:,} of {name} is not as it was; the run goes on after it"
                print(printable(hide_secrets(news)), flush=True)  # on whichever rank reads it
            lane.skip(behind.pop(index, 0), on_progress)
        for request in plan.requests_from(first):
            if request.reader != reader:
                behind[request.lane] += request.size
                continue
            lane = lanes[request.lane]
            lane.skip(behind.pop(request.lane, 0))
            yield self.collated(lane.take(request.size), request.number), lane.place

    def epoch(self) -> float | None:
        """Until every example has come once, it counts none twice, and needs a __len__."""
        places = self.latest([place._replace(mark=START) for place in self.places])
        different = sum(place.first_epoch for place in places)
        shards = self.shards.for_lanes(len(places)).count
        if different and all(place.turn * len(places) + lane >= shards for lane, place in enumerate(places)):
            return self.examples / different
        return different / self.length if self.length else None

    def latest(self, places: list[Place]) -> list[Place]:
        """Each lane's place, whichever rank has it."""
        lanes = zip(*self.from_every_rank(places), strict=True)
        return [max(lane, key=lambda place: (place.turn, place.taken)) for lane in lanes]

    def state_dict(self) -> dict[str, Any]:
        self.places = self.latest(self.places)
        self.behind.clear()
        lanes = [place.as_plain_values() for place in self.places]
        stream = {"version": self.version, "shards": self.shards.count, "block": self.shards.block, "lanes": lanes}
        return {"examples": self.examples, "micro_batches": self.micro_batches, "stream": stream}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.examples, self.micro_batches, saved = state["examples"], state["micro_batches"], state["stream"]
        if not saved:
            return
        shards, version = self.shards, saved.get("version", 1)
        if version == 1:
            shards.split_as_version_1(saved["shards"])
        if saved["shards"] != shards.count:
            say(f"{shards.title} had {saved['shards']} shards and now has {shards.count}, so it starts afresh")
            return
        if self.whole_epochs and len(saved["lanes"]) > 1 and version == VERSION:
            fail(
                f"this run began without --epochs, and the shards of {shards.title} are at different places; "
                "go on with --steps, or start a new run with --init-from"
            )
        self.version, shards.block = version, saved["block"]
        self.places = [Place.from_plain_values(lane) for lane in saved["lanes"]]
        self.behind.clear()
        way = sum(place.taken - place.mark.examples for place in self.places)
        if way > LONG_WAY:
            say(f"{shards.title} reads {way:,} examples again to reach its place")

    # Validation and samples

    def read_once(self) -> Iterator[MicroBatch]:
        """This rank's share of one pass. A micro-batch holds examples of one shard, so it is the same on any rank."""
        shards = self.shards.for_lanes(MOST_PIECES)
        # Ranks can take turns at one shard only if they all see the same examples in it.
        sharers = max(1, self.ranks // shards.count) if self.repeats else 1
        group, turn = divmod(self.rank, sharers)
        own = range(shards.count)[group :: -(-self.ranks // sharers)]
        workers = min(self.workers, len(own))

        def read_shards(reader: int, on_progress: Callable) -> Iterator[tuple[Any, int, int]]:
            for index in own[reader :: workers or 1]:
                cursor = Cursor(shards, index, 0)
                for position in count():
                    items = cursor.take(self.micro_batch_size)
                    if not items:
                        break
                    if position % sharers == turn:
                        number = SETUP - 1 - position * shards.count - index
                        yield self.collated(items, number), len(items), number

        self.close()
        self.feed = self.in_turn(read_shards, workers, cycle(range(workers)))  # one order, so that sums round alike
        with closing(self.feed) as feed:
            for batch, size, number in feed:
                yield deliver(self.cfg.device, self.split, batch, size, number)

    def first(self, count: int) -> Any:
        shards = self.shards.for_lanes(self.shards.count)

        def read() -> list[Any]:
            items = first_examples(shards, count)
            return [self.collated(items, SETUP) if items else None]

        return self.where_it_is_read(read)[0]

    def probe(self, readings: int) -> list[list[Any]]:
        """Reads the first examples several times, each as a batch of one. A generator has no fresh start."""
        if isinstance(self.shards, OneShot):
            return []
        shards = self.shards.for_lanes(self.shards.count)
        shards.block = 1  # or a fingerprint would change with --micro-batch-size

        def read() -> list[Any]:
            items = first_examples(shards, PROBED)
            shards.seed_for(SETUP)
            return [self.collate([item]) for item in items]

        return self.where_it_is_read(lambda: [read() for _ in range(readings)])

    # Readers and ranks

    def collated(self, items: list[Any], number: int) -> Any:
        self.shards.seed_for(number)
        return self.collate(items)

    def in_turn(self, work: Callable, workers: int, turns: Iterable[int], ahead: int = 1) -> Generator:
        """For each reader in `turns`, the next item of `work(reader, on_progress)`, until all readers have ended."""
        if not workers:
            yield from work(0, self.on_progress)
            return
        with ExitStack() as stack:
            running = {}
            for reader in range(workers):
                with signals_held():  # one that cut this short would leave a worker that nothing ends
                    running[reader] = Worker(partial(work, reader), ahead + 1, self.shards.title)
                    stack.callback(running[reader].close)
            for reader in turns:
                item = running[reader].receive(self.on_progress) if reader in running else None
                if item is not None:
                    yield item
                    continue
                running.pop(reader, None)
                if not running:
                    return

    def where_it_is_read(self, function: Callable[[], Any]) -> Any:
        """In a worker of its own, if there are any: a file that this process opened, later workers would share."""
        with closing(self.in_turn(lambda *_: [function()], min(self.workers, 1), [0])) as results:
            return next(results)

    def close(self) -> None:
        if self.feed:
            self.feed.close()
        self.plan, self.ready = None, []

    def from_every_rank(self, value: Any) -> list[Any]:
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value)
        return values
