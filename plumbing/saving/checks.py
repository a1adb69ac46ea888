"""Looks over main()'s variables before the first step, for what an edit has left unsaved or unscaled."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from log_utils import Record
from plumbing.job.console import fail, warn
from plumbing.job.nested import checksum, leaves
from plumbing.step.optimizers import parameters_of, schedulers_of

NOT_STATE = ("train_set", "val_set", "info", "log", "owed_record", "state", "net", "ddp")


def check_state(variables: Record, state: Record) -> Callable[[], None]:
    """Returns a second check, for the first save. A variable that a fork has renamed is passed over."""
    for name, thing in with_members(variables).items():
        if is_left_out(thing, state) and name.split("[")[0] not in NOT_STATE:
            also = ", and the loop's own schedule overrides it" if isinstance(thing, LRScheduler) else ""
            warn(f"`{name}` is in no checkpoint, so a resume resets it{also}; name it where `state` is made")
    if {"model", "optimizers", "scaler"} <= variables.keys() and variables["scaler"].is_enabled():
        check_unscaling(state, variables["model"], variables["optimizers"])
    return watch_for_changes(variables, state)


def check_not_replaced(variables: Record, saved: Record) -> None:
    for name, thing in saved.items():
        if variables.get(name, thing) is not thing:
            fail(
                f"the loop has replaced `{name}`, but the old one is what is trained and saved; change it in place, "
                "as with optimizer.state.clear() or model.load_state_dict()"
            )


def watch_for_changes(variables: Record, state: Record) -> Callable[[], None]:
    """Returns a check of whether a list, a tensor or a frozen module outside `state` has changed, as a teacher may."""
    modules = [part for part in state.values() if isinstance(part, nn.Module)]
    saved = {id(tensor) for module in modules for tensor in module.parameters()}

    def unsaved_in(thing: Any) -> list[Any]:
        if isinstance(thing, nn.Module):
            is_wrapper = any(part in modules for part in thing.modules())
            return [] if is_wrapper else [t for t in (*thing.parameters(), *thing.buffers()) if id(t) not in saved]
        found = leaves(list(thing) if isinstance(thing, deque) else thing)
        return [leaf for leaf in found if isinstance(leaf, (Tensor, int, float)) and id(leaf) not in saved]

    kinds = (nn.Module, Tensor, list, dict, deque)
    things = {name: thing for name, thing in variables.items() if isinstance(thing, kinds) and name not in NOT_STATE}
    groups = [group for part in state.values() for group in getattr(part, "param_groups", [])]
    in_state = set(map(id, [*state.values(), *groups]))
    things = {name: thing for name, thing in things.items() if id(thing) not in in_state}
    before = {name: checksum(unsaved_in(thing)) for name, thing in things.items()}

    def check() -> None:
        for name, thing in things.items():
            if checksum(unsaved_in(thing)) != before[name] and not is_left_out(thing, state):
                warn(f"`{name}` has changed but is in no checkpoint, so a resume resets it; name it in `state`")

    return check


def with_members(variables: Record) -> Record:
    things = dict(variables)
    for name, value in variables.items():
        if type(value) in (dict, list, tuple) and len(value) < 20:
            members = value.items() if isinstance(value, dict) else enumerate(value)
            things |= {f"{name}[{key!r}]": member for key, member in members}
    first_names = {id(thing): name for name, thing in reversed(things.items())}
    return {name: things[name] for name in first_names.values()}


def is_left_out(thing: Any, state: Record) -> bool:
    if not hasattr(type(thing), "load_state_dict") or any(thing is part for part in state.values()):
        return False
    if isinstance(thing, LRScheduler):
        return not schedulers_of(thing.optimizer, state)  # it may be a member of a SequentialLR
    if isinstance(thing, nn.Module):  # a wrapper of the model or a frozen teacher has nothing to save
        saved = {id(p) for part in state.values() if isinstance(part, nn.Module) for p in part.parameters()}
        return any(p.requires_grad and id(p) not in saved for p in thing.parameters())
    return True


def check_unscaling(state: Record, model: nn.Module, optimizers: Record) -> None:
    held = [id(p) for optimizer in optimizers.values() for p in parameters_of(optimizer)]
    if len(held) > len(set(held)):
        warn("two optimizers share a parameter, whose gradient fp16 would unscale twice; give it to one of them")
    others = set(map(id, model.parameters())) - set(held)
    for name, part in state.items():
        if isinstance(part, torch.optim.Optimizer) and any(id(p) in others for p in parameters_of(part)):
            warn(f"with fp16, the gradients of {name} are not unscaled; name it in `optimizers`")
