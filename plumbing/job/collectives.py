"""Notices the collectives in a model's pass, such as a contrastive loss's gather or SyncBatchNorm's."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from plumbing.job.console import fail
from plumbing.job.nested import tensors_in
from plumbing.job.ranks import WORLD_SIZE, from_every_rank


class CollectiveWatch(TorchDispatchMode):
    """Tells `notice` of each collective before it starts: the shapes that must agree on all ranks, if any.

    A pass may round differently under it.
    """

    supports_higher_order_operators = True

    def __init__(self, notice: Callable[[list[Any]], Any]) -> None:
        super().__init__()
        self.notice = notice

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled part of the model would fall back to eager mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            must_agree = re.search("all_?(gather|reduce)", str(func))
            self.notice([tensor.shape for tensor in tensors_in(args[0])] if must_agree else [])
        return func(*args, **(kwargs or {}))


def are_uneven(cfg: Any) -> bool:
    """Whether the ranks' micro-batches differ in number or in size."""
    return WORLD_SIZE > 1 and cfg.batch_size % (cfg.micro_batch_size * WORLD_SIZE) > 0


@contextmanager
def refusing_uneven_collectives(module: nn.Module, cfg: Any) -> Iterator[None]:
    """For uneven micro-batches: inside, a collective in the module's pass ends the job before it can hang."""
    count = math.ceil(cfg.batch_size / cfg.micro_batch_size)
    problem = "the model's forward pass has a collective, but the ranks' micro-batches differ"
    fix = f"use {sizes_that_divide(cfg.batch_size, cfg.micro_batch_size)}"

    def check(shapes: list[Any]) -> None:
        if count % WORLD_SIZE:
            fail(f"{problem} in number: {count} do not divide among {WORLD_SIZE} processes; {fix}")
        if shapes and any(theirs != shapes for theirs in from_every_rank(shapes)):
            fail(f"{problem} in size; {fix}")

    def begin(*_: Any) -> None:
        in_a_pass.enter_context(CollectiveWatch(check))

    with (
        ExitStack() as in_a_pass,
        module.register_forward_pre_hook(begin, prepend=True),
        module.register_forward_hook(lambda *_: in_a_pass.close(), always_call=True),
    ):
        yield


def sizes_that_divide(batch_size: int, micro_batch_size: int) -> str:
    share = math.ceil(batch_size / WORLD_SIZE)
    size = next(size for size in range(min(micro_batch_size, share), 0, -1) if share % size == 0)
    batch = f"--batch-size {share * WORLD_SIZE} " if batch_size % WORLD_SIZE else ""
    return f"{batch}--micro-batch-size {size}"
