"""Notes what a model holds, so that it can be put back."""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from plumbing.tensors import is_dense

REGISTRIES = ("_parameters", "_buffers", "_modules")
CONTAINERS = (dict, list, set, deque, tuple)


def snapshot(model: nn.Module, parameters: Iterable[Tensor] = (), is_thorough: bool = False) -> Callable[[], None]:
    """Returns a function that puts back the model's attributes, types and buffers, and the values of `parameters`.

    A thorough one is too slow for each step: it covers what its dicts and lists hold too, and takes no device memory.
    """
    attributes = [vars(module) for module in model.modules()]
    if is_thorough:
        contents = contents_within(attributes)
    else:
        registries = [own[name] for own in attributes for name in REGISTRIES if isinstance(own[name], dict)]
        contents = [(each, items_of(each)) for each in attributes + registries]
    device = "cpu" if is_thorough else None
    tensors = filter(is_dense, [*model.parameters(), *model.buffers()])
    memory = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
    writable = [buffer for buffer in model.buffers() if is_dense(buffer) and 0 not in buffer.stride()]
    values = [(tensor, tensor.detach().to(device, copy=True)) for tensor in [*parameters, *writable]]

    @torch.no_grad()
    def put_back() -> None:
        for container, items in contents:
            refill(container, items)
        for tensor, data, requires_grad in memory:
            tensor.data = data
            tensor.requires_grad = requires_grad
        for tensor, value in values:
            tensor.copy_(value)

    return put_back


def contents_within(waiting: list[Any]) -> list[tuple[Any, list[Any]]]:
    """Each container that these lead to, with its items."""
    found = {}
    while waiting:
        container = waiting.pop()
        if id(container) not in found:
            items = items_of(container)
            found[id(container)] = container, items
            waiting += [item for item in items if isinstance(item, CONTAINERS)]
    return list(found.values())


def items_of(container: Any) -> list[Any]:
    """A dict's keys and values come in turn."""
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)


def refill(container: Any, items: list[Any]) -> None:
    """In place, since other objects may share it. One that has not changed may be read-only."""
    now = items_of(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
