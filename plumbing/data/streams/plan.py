"""Which lane each micro-batch comes from, and which of this rank's readers takes it."""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple


class Request(NamedTuple):
    number: int  # in the whole run
    lane: int
    size: int
    reader: int | None  # None if it is another rank's. It decides the speed, and never the examples


class Plan:
    """The global batches of one size, from some micro-batch on."""

    def __init__(
        self, batch_size: int, micro_batch_size: int, lanes: int, version: int, rank: int, ranks: int, workers: int
    ) -> None:
        self.batch_size = batch_size
        self.sizes = [min(micro_batch_size, batch_size - start) for start in range(0, batch_size, micro_batch_size)]
        self.cuts = len(self.sizes)
        self.own_cuts = range(rank, self.cuts, ranks)
        self.lanes = lanes
        self.version = version
        # After as many steps as there are lanes, the pattern repeats.
        own = dict.fromkeys((step * self.cuts + cut) % lanes for step in range(lanes) for cut in self.own_cuts)
        self.workers = min(workers, len(own)) if lanes > 1 or not own else workers  # they take turns at a single lane
        self.readers = max(1, self.workers)
        self.reader_of = {lane: index % self.readers for index, lane in enumerate(own)}

    def lanes_of(self, reader: int) -> list[int]:
        return [lane for lane, theirs in self.reader_of.items() if theirs == reader or self.lanes == 1]

    def step_at(self, micro_batches: int) -> list[Request]:
        """The next global batch after so many micro-batches, which may have been of another size."""
        step = -(-micro_batches // self.cuts)
        first = step * self.cuts
        # The short micro-batch moves through the step, or the same lanes would always get it.
        shift = first // math.lcm(self.lanes, self.cuts) % math.gcd(self.lanes, self.cuts) if self.version > 1 else 0
        requests = []
        for cut in range(self.cuts):
            lane, reader = (first + cut) % self.lanes, None
            if cut in self.own_cuts:
                turn = step * len(self.own_cuts) + self.own_cuts.index(cut)
                reader = self.reader_of[lane] if self.lanes > 1 else turn % self.readers
            requests.append(Request(first + cut, lane, self.sizes[cut - shift], reader))
        return requests

    def requests_from(self, micro_batches: int) -> Iterator[Request]:
        for start in count(micro_batches, self.cuts):
            yield from self.step_at(start)
