"""The optimizers' settings: their peak rates, and which setting wins when a flag has changed at a resume."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from log_utils import Record
from plumbing.job.console import fail
from plumbing.job.flags import is_same


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def schedulers_of(optimizer: Any, state: Record) -> list[LRScheduler]:
    return [part for part in state.values() if isinstance(part, LRScheduler) and part.optimizer is optimizer]


class PeakRates:
    """The rate that each parameter group was built with. Make it before a checkpoint is restored."""

    def __init__(self, optimizers: Record, state: Record) -> None:
        self.optimizers = {name: each for name, each in optimizers.items() if not schedulers_of(each, state)}
        self.rates = {name: [group["lr"] for group in each.param_groups] for name, each in self.optimizers.items()}

    def groups(self) -> Iterator[tuple[Record, float]]:
        """Looks the groups up anew, since load_state_dict replaces them."""
        for name, optimizer in self.optimizers.items():
            if len(optimizer.param_groups) != len(self.rates[name]):
                fail(f"{name} has gained a parameter group, which a resume would lack; build it with all its groups")
            yield from zip(optimizer.param_groups, self.rates[name], strict=True)


def settings_of(optimizer: Any) -> list[Record]:
    """What a checkpoint holds as each group's `built_with`."""
    kind = {"class": type(optimizer).__name__}
    groups = optimizer.param_groups
    return [{key: group[key] for key in group if key not in ("params", "built_with")} | kind for group in groups]


def with_settings(saved: Record, built_with: list[Record]) -> Record:
    groups = [group | {"built_with": built} for group, built in zip(saved["param_groups"], built_with, strict=False)]
    return saved | {"param_groups": groups + saved["param_groups"][len(groups) :]}


def with_changes(saved: Record, built_with: list[Record]) -> Record:
    """An optimizer's saved state, in which a setting that is now built otherwise has its new value."""
    groups = [dict(group) for group in saved["param_groups"]]
    for group, now in zip(groups, built_with, strict=False):  # torch says it if their numbers differ
        then = group.pop("built_with", now)
        if now["class"] != then["class"]:
            raise ValueError(f"it was {then['class']} and is now {now['class']}")
        group |= {key: now[key] for key in now if key not in then or not is_same(now[key], then[key])}
    return saved | {"param_groups": groups}


def follows_the_step(part: Any) -> bool:
    return isinstance(part, LRScheduler) and not isinstance(part, ReduceLROnPlateau)


def replay(scheduler: LRScheduler, first_rates: list[float], steps: int) -> None:
    """Steps a new scheduler up to its place. Loading its state would bring back the old flags' values."""
    for group, rate in zip(scheduler.optimizer.param_groups, first_rates, strict=True):
        group["lr"] = rate
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps):
            scheduler.step()
