"""Writes beside training: one copy of the state in host memory, and one thread that works through its tasks."""

import concurrent.futures
import copy
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from plumbing.job.nested import can_pin_for, is_dense, map_leaves, memory_of
from plumbing.job.processes import DISK_ERRORS, explain
from plumbing.job.scope import Scope
from plumbing.job.watchdog import stop_with_error


class HostCopy:
    """Copies into the same tensors each time, since fresh memory is many times slower, and pinning it slower still."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    @torch.no_grad()
    def take(self, state: Any) -> Any:
        """What an earlier call returned is overwritten."""
        spare: dict[Any, list[Tensor]] = {}
        while self.tensors:
            tensor = self.tensors.pop()
            spare.setdefault((tensor.shape, tensor.dtype), []).append(tensor)
        copies: dict[Any, Tensor] = {}
        devices = set()

        def take_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if not is_dense(leaf):
                return leaf.detach().to("cpu", copy=True)
            if memory_of(leaf) not in copies:  # tied tensors stay one
                fitting = spare.get((leaf.shape, leaf.dtype))
                self.tensors.append(fitting.pop() if fitting else make_room(leaf))
                copies[memory_of(leaf)] = self.tensors[-1].copy_(leaf, non_blocking=can_pin_for(leaf.device))
                devices.add(leaf.device)
            return copies[memory_of(leaf)]

        result = map_leaves(take_leaf, state)
        for device in filter(can_pin_for, devices):
            torch.accelerator.synchronize(device)
        return result


def make_room(tensor: Tensor) -> Tensor:
    if can_pin_for(tensor.device):
        with suppress(RuntimeError):  # the host may refuse to pin so much
            return torch.empty_like(tensor, device="cpu", pin_memory=True)
    return torch.empty_like(tensor, device="cpu")


class Writer:
    """Does its tasks in order. The first error stops the run, and drops the tasks after it."""

    def __init__(self, in_background: bool) -> None:
        self.in_background = in_background
        self.thread = Scope.current.enter_context(concurrent.futures.ThreadPoolExecutor(1, "writer"))
        self.last: list[concurrent.futures.Future[None]] = []
        self.has_failed = self.may_pass = False

    def do(self, task: Callable[[], Any]) -> None:
        if self.in_background:
            self.last = [self.thread.submit(self.attempt, task)]
        else:
            self.attempt(task)

    def attempt(self, task: Callable[[], Any]) -> None:
        try:
            if not self.has_failed:
                task()
        except (Exception, SystemExit) as error:
            self.has_failed = True
            causes = [cause for cause in (error, error.__context__) if isinstance(cause, OSError)]
            self.may_pass = any(cause.errno not in DISK_ERRORS for cause in causes)
            message = explain(error) or f"a checkpoint could not be written:\n{traceback.format_exc()}"
            stop_with_error(message.removeprefix("error: "))

    def allow_last_try(self) -> None:
        """For the save at the stop, after an error that may have passed, such as a file server's restart."""
        if self.may_pass:
            self.has_failed = False

    def wait(self, timeout: float | None = None) -> None:
        concurrent.futures.wait(self.last, timeout)
