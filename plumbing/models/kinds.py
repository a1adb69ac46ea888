"""Kinds of state that a checkpoint must tell apart, and for which torch has no common type."""

from abc import ABC
from collections.abc import Callable

import torch
from torch import nn

from log_utils import Record


class Average(ABC):
    """Its state dict has the keys of its `model`. Average.register(cls) declares a class as one."""

    model: nn.Module
    load_state_dict: Callable[[Record], None]


class Scheduler(ABC):
    """It sets the rates of its `optimizer`. Scheduler.register(cls) declares a class as one."""

    optimizer: torch.optim.Optimizer


Scheduler.register(torch.optim.lr_scheduler.LRScheduler)
