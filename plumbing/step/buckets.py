"""What DDP's buckets do not do by themselves: keep their grouping over a resume, and follow freezing and unfreezing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from plumbing.job.console import fail
from plumbing.job.ranks import WORLD_SIZE, max_over_ranks


class Buckets:
    """For a module without DDP it does nothing but clear the gradients."""

    def __init__(self, ddp: Any) -> None:
        self.ddp = ddp
        self.is_ddp = isinstance(ddp, nn.parallel.DistributedDataParallel)
        self.parameters: list[nn.Parameter] = ddp._module_parameters if self.is_ddp else []
        numbers = self.numbers_in_buckets() if self.is_ddp else []
        self.inside = [self.parameters[number] for number in numbers]
        self.outside = [self.parameters[number] for number in sorted({*range(len(self.parameters))} - {*numbers})]
        self.expects_all = self.is_ddp and not (ddp.find_unused_parameters or ddp.static_graph)
        self.order: list[int] = []  # the parameters, bucket by bucket, once DDP has regrouped them
        self.excused: list[nn.Parameter] = []

    def numbers_in_buckets(self) -> list[int]:
        number_of = {id(parameter): number for number, parameter in enumerate(self.parameters)}
        buckets = self.ddp.reducer._get_zeros_like_grad_buckets()
        return [number_of[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]

    def clear(self, parameters: list[nn.Parameter]) -> None:
        """A gradient that is a view of its bucket stays, or the next pass would allocate another beside it."""
        keeps_views = self.expects_all and self.ddp.gradient_as_bucket_view
        for parameter in self.outside if keeps_views else parameters:
            parameter.grad = None
        views = [parameter.grad for parameter in self.inside if parameter.grad is not None]
        if views:
            torch._foreach_zero_(views)

    def excuse_frozen(self) -> None:
        """Before the last backward pass. DDP waits for a gradient from what was frozen after the wrap, too."""
        for parameter in self.inside if self.expects_all else []:
            if not parameter.requires_grad:
                self.excused.append(parameter)
                send_zeros(parameter)

    def finish(self) -> None:
        if not self.is_ddp:
            return
        check_all_parameters_used(self.ddp)
        if self.expects_all and not self.order:
            self.ddp.reducer._rebuild_buckets()  # DDP would at the next pass, by when the optimizer fills the memory
            self.order = self.numbers_in_buckets()
        while self.excused:
            self.excused.pop().grad = None
        self.average_unfrozen([parameter for parameter in self.outside if parameter.requires_grad])

    def average_unfrozen(self, parameters: list[nn.Parameter]) -> None:
        """DDP does not know of what was frozen at the wrap."""
        is_used = max_over_ranks(*[parameter.grad is not None for parameter in parameters]) if parameters else []
        for parameter, used in zip(parameters, is_used, strict=True):
            if used:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                mean = gradient.contiguous().div_(WORLD_SIZE)
                dist.all_reduce(mean)
                parameter.grad = gradient.copy_(mean)  # a fused optimizer needs the parameter's own layout

    def regroup(self, order: list[int]) -> None:
        """DDP groups by the order of its first pass's gradients, and a sum of three rounds by that grouping.

        So a resume shows it the same order, with zeros, and without calling the model. A collective.
        """
        if not self.expects_all or WORLD_SIZE < 3 or sorted(order) != sorted(self.numbers_in_buckets()):
            return
        self.ddp.reducer.prepare_for_forward()
        self.ddp.reducer.prepare_for_backward([])
        for number in order:
            send_zeros(self.parameters[number])
        self.ddp.reducer._rebuild_buckets()
        self.order = order


def send_zeros(parameter: nn.Parameter) -> None:
    was_trained = parameter.requires_grad
    parameter.requires_grad_(True).backward(torch.zeros_like(parameter))
    parameter.requires_grad_(was_trained)


def check_all_parameters_used(ddp: Any) -> None:
    """DDP would notice only in the next step, by when the ranks have drifted apart or hung."""
    try:
        if isinstance(ddp, nn.parallel.DistributedDataParallel):
            ddp._check_reducer_finalized()
    except RuntimeError:
        fail("a step left parameters unused; freeze them, or set find_unused_parameters=True in train.py's main()")
