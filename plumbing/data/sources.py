"""What a source of micro-batches is given and what it gives back, be it an indexed dataset or a stream.

Each has a `length` or None, `first(most)`, which moves nothing on, and `read`, which yields this rank's Loaded, WAITING
or CATCHING_UP. One for training is also told what was `trained_on`, and has an `epoch` and a state dict: collectives.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

WAITING = None  # in place of a micro-batch: the workers have sent nothing for half a second
CATCHING_UP = "catching up"  # in place of a micro-batch: a stream is on its way to its place, and has not hung


class Loaded(NamedTuple):
    number: int  # in the whole run, whichever rank has it; it decides the random draws
    size: int
    batch: Any
    place: Any = None  # where a stream stands after it


@dataclasses.dataclass
class Loading:
    seed: int
    batch_size: int
    micro_batch_size: int
    collate: Callable[[list[Any]], Any]
    workers: int  # for each rank
    pin: bool
    ahead: int  # how many micro-batches a rank's workers should have ready
    first_step: int = 1  # of this job
    epochs: dict[int, int] = dataclasses.field(default_factory=dict)  # what each dataset was last told, by its id

    @functools.cached_property
    def cuts(self) -> list[range]:
        """A step's micro-batches. Rank r takes cuts[r::WORLD_SIZE]."""
        return cut(self.batch_size, self.micro_batch_size)


def cut(length: int, size: int) -> list[range]:
    return [range(length)[start : start + size] for start in range(0, length, size)]


def is_stream(dataset: Any) -> bool:
    """A streamed Hugging Face dataset has a __getitem__, and a wrapped one may have a __len__."""
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not is_indexed)
