"""Loads an optimizer's state by the names of its parameters."""

import copy
from typing import Any

import torch

from log_utils import Record
from plumbing.moving import move
from plumbing.records import is_same
from plumbing.tensors import is_dense, map_leaves


def describe_groups(optimizer: Any, weights: dict[tuple[str, str], Any]) -> list[Record]:
    """Each parameter group's settings, and the names of its parameters."""
    names = {weight: ".".join(name) for name, weight in weights.items()}
    groups = []
    for group in optimizer.param_groups:
        settings = {key: copy.copy(value) for key, value in group.items() if key != "params"}
        members = [names.get(parameter, "") for parameter in group["params"]]
        groups.append({"class": type(optimizer).__name__, "names": members, "settings": settings})
    return groups


def load_optimizer(optimizer: Any, saved: Record, built_with: list[Record], same_types: bool) -> None:
    """Goes by the parameters' names. A setting that is now built otherwise, such as the weight decay, wins."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    stays_on_host = parameters[0].is_cpu  # then it must leave the mapped file, which will be pruned
    saved = map_leaves(lambda t: t.clone() if is_dense(t) and (stays_on_host or t.numel() == 1) else t, saved)
    if "param_groups" not in saved:  # a wrapper with a layout of its own
        return optimizer.load_state_dict(saved)
    numbers: dict[str, int] = {}
    groups = []
    for group, then, now in zip(saved["param_groups"], saved["built_with"], built_with, strict=True):
        then = now | then
        if then["class"] != now["class"] or set(then["names"]) != set(now["names"]):
            raise ValueError(f"it is another {then['class']}, or its groups hold other parameters")
        numbers |= dict(zip(then["names"], group["params"], strict=True))
        settings = now["settings"].items()
        changed = {key: value for key, value in settings if not is_same(value, then["settings"].get(key))}
        groups.append(group | changed | {"lr": group["lr"]})
    old_numbers = [number for group in groups for number in group["params"]]
    names = [name for now in built_with for name in now["names"]]
    state = {new: saved["state"].get(numbers[name]) for new, name in zip(old_numbers, names, strict=True)}
    shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}  # of no one parameter
    by_number = {number: values for number, values in state.items() if values}
    optimizer.load_state_dict(saved | {"state": shared | by_number, "param_groups": groups})

    # torch loads all state in its parameter's type, which rounds a wider copy and spoils counters and text.
    if same_types and type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
        for parameter, values in zip(parameters, state.values(), strict=True):
            for key in (values or {}).keys() - {"step"}:
                optimizer.state[parameter][key] = move(values[key], parameter.device.type, pin=False)
