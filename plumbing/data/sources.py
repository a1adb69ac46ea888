"""What the loop asks of a dataset's reader, and the micro-batches that it gets."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from plumbing.moving import move
from plumbing.seeds import FORWARD, SETUP, seed_all

PROBED = 32  # examples that tell a dataset from another


class Reading(Protocol):
    """The settings that decide what is read, and where."""

    seed: int
    epochs: float
    batch_size: int
    micro_batch_size: int
    workers: int
    device: str


class MicroBatch(NamedTuple):
    batch: Any  # on the device
    size: int  # examples
    number: int  # in the whole run, whichever rank has it; it decides the random draws
    split: str = "train"  # its metrics' prefix: train, val or val/NAME
    is_filler: bool = False


class Source(Protocol):
    """Batches, for a dataset that can be indexed, or else a Stream."""

    cfg: Reading
    split: str
    collate: Callable[[list[Any]], Any]
    length: int | None  # None for a stream that does not tell
    examples: int
    waited: float

    def take(self, step: int, batch_size: int) -> list[MicroBatch]: ...

    def read_ahead(self, step: int, batch_size: int) -> None: ...

    def read_once(self) -> Iterator[MicroBatch]: ...

    def first(self, count: int) -> Any: ...

    def probe(self, readings: int) -> list[list[Any]]: ...

    def epoch(self) -> float | None: ...

    def close(self) -> None: ...


def deliver(device: str, split: str, batch: Any, size: int, number: int) -> MicroBatch:
    return MicroBatch(move(batch, device), size, number, split)


def first_examples(source: Source, count: int) -> Any:
    """One batch, on the device, and always the same. It leaves the generators seeded for a forward pass."""
    batch = source.first(count)
    seed_all(source.cfg.seed, SETUP, FORWARD, source.cfg.device)
    return move(batch, source.cfg.device)
