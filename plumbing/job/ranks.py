"""This process's place in the job, and the small collectives that the ranks share values with."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

RANK = int(os.environ.get("RANK", 0))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


def from_rank_zero(fn: Callable[[], Any]) -> Any:
    """Calls `fn` on rank 0, and returns its result on every rank. A collective."""
    result = [fn() if RANK == 0 else None]
    if WORLD_SIZE > 1:
        dist.broadcast_object_list(result)
    return result[0]


def from_every_rank(value: Any) -> list[Any]:
    """Each rank's value, in the order of the ranks. A collective."""
    values = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(values, value)
    return values


def max_over_ranks(*numbers: int) -> list[int]:
    """A collective that never waits for a GPU."""
    if WORLD_SIZE == 1:
        return list(numbers)
    highest = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return highest.tolist()


def on_any_rank(condition: Any) -> bool:
    """A collective that never waits for a GPU."""
    return bool(max_over_ranks(bool(condition))[0])


def start_mean_over_ranks(value: Tensor | float, device: torch.device) -> Callable[[], Tensor]:
    """A collective on the device, which runs beside other work until its result is asked for."""
    if isinstance(value, Tensor) and value.device == device:
        share = value.float() / WORLD_SIZE
    else:
        share = torch.full((), float(value) / WORLD_SIZE, dtype=torch.float32, device=device)  # a copy would wait
    work = dist.all_reduce(share, async_op=True) if WORLD_SIZE > 1 else None

    def result() -> Tensor:
        if work is not None:
            work.wait()
        return share

    return result
