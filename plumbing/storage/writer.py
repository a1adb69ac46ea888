"""Writes beside training, from one copy of the state in host memory."""

import copy
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from torch import Tensor

from log_utils import Record
from plumbing.ranks import RANK
from plumbing.tensors import is_dense, map_leaves, memory_of


class Writer:
    """Runs rank 0's tasks in turn, in a thread. Without `background`, it copies nothing and waits for each."""

    def __init__(self, background: bool, before_each: Callable[[], None] = lambda: None) -> None:
        self.before_each = before_each
        self.background = background
        self.thread = futures.ThreadPoolExecutor(1)
        self.tasks: list[futures.Future[None]] = []
        self.host_tensors: list[Tensor] = []

    def hold(self, content: Record) -> Record:
        """What a task can read while training goes on. It overwrites the last copy, so wait() comes first."""
        return copy_to_host(content, self.host_tensors) if self.background else content

    def submit(self, task: Callable[[], None]) -> None:
        def run() -> None:
            self.before_each()
            task()

        if RANK == 0:
            self.tasks.append(self.thread.submit(run))
        if not self.background:
            self.wait()

    def wait(self) -> None:
        futures.wait(self.tasks)

    def raise_errors(self) -> None:
        while self.tasks and self.tasks[0].done():
            self.tasks.pop(0).result()

    def close(self) -> None:
        self.thread.shutdown()


@torch.no_grad()
def copy_to_host(content: Any, tensors: list[Tensor]) -> Any:
    """Copies into `tensors`, of the last call, where they fit: fresh memory is many times slower. Ties stay ties."""
    spare: dict[Any, list[Tensor]] = {}
    while tensors:
        spare.setdefault((tensors[-1].shape, tensors[-1].dtype), []).append(tensors.pop())
    copies: dict[Any, Tensor] = {}

    def copy_leaf(leaf: Any) -> Any:
        if not is_dense(leaf):
            return leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else copy.deepcopy(leaf)
        if memory_of(leaf) not in copies:
            fitting = spare.get((leaf.shape, leaf.dtype))
            tensors.append(fitting.pop() if fitting else torch.empty_like(leaf, device="cpu"))
            copies[memory_of(leaf)] = tensors[-1].copy_(leaf)
        return copies[memory_of(leaf)]

    return map_leaves(copy_leaf, content)
