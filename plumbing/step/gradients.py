"""Finishes a step's gradient, once the backward passes have added it up."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.job.console import fail
from plumbing.job.nested import local
from plumbing.job.ranks import from_every_rank
from plumbing.step.optimizers import parameters_of


def check_all_parameters_used(ddp: Any) -> None:
    """DDP would notice only in the next step, by when the ranks have drifted apart or hung."""
    try:
        if isinstance(ddp, nn.parallel.DistributedDataParallel):
            ddp._check_reducer_finalized()
    except RuntimeError:
        fail("a step left parameters unused; freeze them, or set find_unused_parameters=True in train.py's main()")


def divide_gradients(model: nn.Module, total_weight: Tensor) -> None:
    """Turns the gradient of a weighted sum into that of the mean. It is 0 if nothing had weight."""
    gradients = [local(gradient) for parameter in model.parameters() if (gradient := parameter.grad) is not None]
    if gradients:
        torch._foreach_mul_(gradients, total_weight.reciprocal().nan_to_num_(nan=math.nan, posinf=0.0))


def optimized_parameters(model: nn.Module, state: Record) -> list[nn.Parameter]:
    """Those of the model's that an optimizer in `state` holds, on any rank. A collective."""
    optimizers = [part for part in state.values() if hasattr(part, "param_groups")]
    held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    mine = {name for name, parameter in model.named_parameters() if id(parameter) in held}
    names = set().union(*from_every_rank(mine))
    return [parameter for name, parameter in model.named_parameters() if name in names]
