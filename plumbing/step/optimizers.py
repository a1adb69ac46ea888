"""The optimizers' settings: checks at the start, and what a resume keeps and changes of them."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from log_utils import Record
from plumbing.job.console import warn
from plumbing.job.flags import is_same
from plumbing.job.nested import leaves, move, on_host


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def schedulers_of(optimizer: Any, state: Record) -> list[LRScheduler]:
    return [part for part in state.values() if isinstance(part, LRScheduler) and part.optimizer is optimizer]


def check_optimizers(model: nn.Module, optimizers: Record, optimized: list[nn.Parameter]) -> None:
    """Warns of what would train wrongly, or not at all."""
    trained = {name.replace("_orig_mod.", ""): p for name, p in model.named_parameters() if p.requires_grad}
    held = set(map(id, optimized))
    idle = [name for name, p in trained.items() if id(p) not in held]
    if idle:
        warn(
            f"{len(idle)} trainable parameters, such as {idle[0]}, are in no optimizer and will not change; "
            "give them to one, or freeze them with requires_grad_(False)"
        )
    for name in [name for name, p in trained.items() if p.is_floating_point() and p.itemsize < 4][:1]:
        warn(
            f"trained weights such as {name} are {trained[name].dtype}, so small updates and late micro-batches round "
            "away. In build_model, add `for p in model.parameters(): p.data = p.data.float() if p.requires_grad else "
            "p.data`, and get the speed from --amp."
        )
    own = set(map(id, model.parameters()))
    for name, optimizer in optimizers.items():
        if any(p.requires_grad and id(p) not in own for p in parameters_of(optimizer)):
            warn(
                f"{name} holds parameters that are not the model's, whose gradients are not reset, divided or "
                "averaged over the ranks; make them part of the model"
            )
        scaled = [group for group in optimizer.param_groups if group.get("lr_scale", 1) != 1]
        if any(group["lr"] == optimizer.defaults.get("lr") for group in scaled):
            warn(
                f"{name} has groups with an lr_scale, which only timm's schedulers read. In build_optimizer, add "
                '`for group in optimizer.param_groups: group["lr"] *= group.pop("lr_scale", 1)`.'
            )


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


def undo_casts(optimizer: Any, saved: Record) -> None:
    """torch loads all state in its parameter's type, which rounds a wider copy and spoils counters and text."""
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
        loaded = optimizer.state.get(parameter, {})
        for key, value in saved["state"].get(number, {}).items():
            if key != "step" and key in loaded and kinds_in(value) != kinds_in(loaded[key]):
                loaded[key] = move(on_host(value, clone=True), parameter.device)


def kinds_in(value: Any) -> list[Any]:
    return [leaf.dtype if isinstance(leaf, Tensor) else leaf for leaf in leaves(value)]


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
