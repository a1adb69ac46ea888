"""What shows only as a model trains: a loss that needs a "weight", and a 16-bit weight that is unfrozen."""

import itertools
import math
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.data.sources import MicroBatch
from plumbing.messages import require
from plumbing.models.half_weights import trains_half_weights
from plumbing.ranks import gather

MEAN = 1  # torch's number for that reduction
ARITHMETIC = tuple(f"{name}Backward" for name in ("Add", "Sub", "Mul", "Div", "Neg", "Mean", "Sum", "ToCopy"))
NO_WEIGHT = (
    "the loss is a mean over a count that differs between micro-batches, so it changes with the cut of the batch; add "
    '"weight": (labels != -100).sum() to the model\'s output, with labels[:, 1:] if it shifts them, or '
    "class_weights[labels].sum() if it weighs classes. For a mean of each example's own mean, give their count"
)


class Guards:
    """With no "weight", a loss counts as a mean over examples. So each example must add as much to its divisor."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.noted: deque[tuple[Any, int, list[Tensor]]] = deque(maxlen=1000)

    def note(self, step: int, net: nn.Module, micro: MicroBatch, output: Record) -> None:
        """It never waits for the device."""
        if micro.split == "train" and "weight" not in output:
            divisors = divisors_of(getattr(output.get("loss"), "grad_fn", None))
            if divisors:
                whole_batch = step, type(net).__name__, len(divisors)  # a step may train several networks
                self.noted.append((whole_batch, micro.size, divisors))

    def check(self) -> None:
        """A collective."""
        mine = [(batch, [divisor.cpu() / size for divisor in divisors]) for batch, size, divisors in self.noted]
        self.noted.clear()
        first_of: dict[Any, list[Tensor]] = {}
        for batch, per_example in itertools.chain(*gather(mine)):
            first = first_of.setdefault(batch, per_example)
            require(all(map(is_close, first, per_example)), NO_WEIGHT)
        problem = "a 16-bit weight was unfrozen, whose updates round away"
        require(not trains_half_weights(self.model), f"{problem}; build it in float32")


def divisors_of(node: Any) -> list[Tensor]:
    """Of the cross-entropies that a loss adds up. A compiled model shows none."""
    found, seen = [], set()
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node.name().startswith("NllLoss") and node._saved_reduction == MEAN:
            if not node._raw_saved_total_weight.unpack_hook:  # activation checkpointing would make the pass again
                found.append(node._saved_total_weight)
        elif node.name().startswith(ARITHMETIC):
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def is_close(one: Tensor, other: Tensor) -> bool:
    return math.isclose(one, other, rel_tol=math.sqrt(torch.finfo(one.dtype).eps))
