"""What an optimizer's groups, and the schedulers in the state, say of the learning rate."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from log_utils import Record
from plumbing.messages import require
from plumbing.models.kinds import Scheduler


def peak_rate(group: Record, optimizer: Optimizer, lr: float) -> float | None:
    """The group's own rate, times an lr_scale that it does not have in it yet."""
    rate, scale = group.get("lr"), group.get("lr_scale", 1)
    if rate is None:
        return None
    is_unscaled = rate in (lr, optimizer.defaults.get("lr")) and not math.isclose(rate, lr * scale)
    return rate * scale if is_unscaled else rate


def scheduled_optimizers(state: Record, lr: float) -> list[Optimizer]:
    schedulers = [part for part in state.values() if isinstance(part, Scheduler)]
    for scheduler in schedulers:
        for group in scheduler.optimizer.param_groups if isinstance(scheduler, LRScheduler) else []:
            scale = group.get("lr_scale", 1)
            is_applied = scale == 1 or math.isclose(group.get("initial_lr", group["lr"]), lr * scale)
            require(is_applied, "torch's schedulers ignore lr_scale; in its place, give the group an lr of lr * scale")
    return [scheduler.optimizer for scheduler in schedulers]
