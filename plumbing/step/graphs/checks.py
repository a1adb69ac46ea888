"""For graphs.py: what a graph freezes of a model and a batch, and trial passes that leave no trace."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from log_utils import Statistic
from plumbing.job.nested import field_names, fingerprint, leaves, map_leaves
from plumbing.job.seeds import host_generators, keeping_generators

TOLERANCE = 1e-4  # as a share of a tensor's norm
GRADIENT_TOLERANCE = 1e-2  # many backward kernels add up in no fixed order
LONGEST_WATCHED = 100  # going through a vocabulary at each pass would cost more than the graph saves
PLAIN = (int, float, str, type(None), bytes, np.generic)
CONTAINERS = (list, tuple, set, deque, Mapping)
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TORCHS_OWN = set(vars(nn.Module())) - {"training"}


class NoGraph(Exception):
    """Says why the model cannot be replayed."""


class ChangesItself(NoGraph):
    """A pass sets something in a module, which a replay would not."""


# What a graph freezes


def describe_batch(batch: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    unfold("batch", batch, found, whole=True)
    return {name: describe_input(value) for name, value in found.items()}


def describe_input(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad, value.device
    return value if isinstance(value, PLAIN) else type(value)


def describe_model(net: nn.Module, device: torch.device) -> dict[str, Any]:
    on_cpu = device.type == "cpu"
    return {name: describe_attribute(value, on_cpu) for name, value in contents_of(net).items()}


def describe_attribute(value: Any, on_cpu: bool) -> Any:
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, Tensor):
        if value.is_cpu and not on_cpu and value.numel() <= LONGEST_WATCHED:
            return fingerprint(value)  # a kernel takes it as a constant
        return value.shape, value.stride(), value.dtype, value.requires_grad, value.data_ptr()
    if isinstance(value, np.ndarray) and value.size <= LONGEST_WATCHED:
        return fingerprint(value)
    if isinstance(value, CONTAINERS):
        return len(value) if len(value) <= LONGEST_WATCHED else (id(value), len(value))
    return type(value) if field_names(value) else id(value)


def contents_of(net: nn.Module) -> dict[str, Any]:
    """The parameters, buffers, hooks and Python attributes of all its modules, and what these hold."""
    found: dict[str, Any] = {}
    for path, module in net.named_modules(prefix="model"):
        attributes = vars(module)
        own = {name: value for name, value in attributes.items() if name not in TORCHS_OWN}
        hooks = {name: attributes[name] for name in HOOKS if attributes[name]}
        for name, value in (module._parameters | module._buffers | own | hooks).items():
            unfold(f"{path}.{name}", value, found, whole=False)
    return found


def unfold(name: str, value: Any, found: dict[str, Any], whole: bool) -> None:
    """Adds the value to `found`, and all that is nested in it."""
    found[name] = value
    if isinstance(value, (PLAIN, Tensor)):
        return
    items: Iterable[tuple[Any, Any]]
    if not isinstance(value, CONTAINERS):
        items = [(field, getattr(value, field)) for field in field_names(value)]
    elif whole or len(value) <= LONGEST_WATCHED:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
    else:
        items = []
    for key, item in items:
        unfold(f"{name}.{key}", item, found, whole)


def first_change(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for name in old | new:
        if name not in old or name not in new or [old[name]] != [new[name]]:  # in a list, a NaN equals itself
            return name
    return None


# Trial passes


def trial(run: Callable[[Any], Any], net: nn.Module, batch: Any, device: torch.device) -> dict[str, Any]:
    """All that a pass of `run`, which is `net` or its graph, gives and changes, by name."""
    results = {}
    with undoing(net, device) as before:
        with buffers_in_place(net):
            output = run(map_results(Tensor.clone, batch))
            gradients = gradients_of(net, output["loss"])
        for key, value in output.items():
            results[f"the output {key!r}"] = map_results(lambda tensor: tensor.detach().clone(), value)
        for name, gradient in gradients.items():
            results[f"the gradient of {name}"] = gradient
        for name, (tensor, _, old) in before.items():
            if not torch.equal(tensor, old):
                results[f"the new value of {name}"] = tensor.detach().clone()
    return results


def gradients_of(net: nn.Module, loss: Tensor, upstream: Tensor | None = None) -> dict[str, Tensor]:
    """For the parameters that the loss depends on. It leaves .grad alone, and DDP does not hear of it."""
    trained = {name: value for name, value in net.named_parameters() if value.requires_grad}
    with torch.autocast(loss.device.type, enabled=False):  # as in the loop's backward pass
        found = torch.autograd.grad(loss, list(trained.values()), upstream, allow_unused=True)
    return {name: gradient for name, gradient in zip(trained, found, strict=True) if gradient is not None}


@contextmanager
def buffers_in_place(net: nn.Module) -> Iterator[None]:
    """Turns `self.buffer = new` into a copy, which a graph can repeat."""
    stores = [(module._buffers, dict(module._buffers)) for module in net.modules()]
    yield
    copies = []
    for store, earlier in stores:
        for name, old in earlier.items():
            new = store[name]
            if old is None or new is None or new is old:
                continue
            if new.shape == old.shape and new.dtype == old.dtype:
                copies.append((old, new.detach().clone()))  # it may be another buffer's old tensor
                store[name] = old
    for old, new in copies:
        old.copy_(new)


@contextmanager
def undoing(net: nn.Module, device: torch.device) -> Iterator[dict[str, tuple[Tensor, Tensor, Tensor]]]:
    """Puts back what a pass inside changes, and raises if a replay would not make the same change.

    Yields each of the model's tensors by name, with its memory and a copy of its values.
    """
    contents = contents_of(net)
    description = describe_model(net, device)
    stores = [(store, items_in(store)) for store in stores_of(net, contents.values())]
    tensors = {name: value for name, value in contents.items() if isinstance(value, Tensor)}
    before = {name: (tensor, tensor.data, tensor.data.clone()) for name, tensor in tensors.items()}
    torch.clear_autocast_cache()  # a cast that is found there would be missing from the graph
    try:
        with keeping_generators():
            draws = host_draws(device)
            yield before
            source = first_change(draws, host_draws(device))
        if source:
            raise NoGraph(f"the model draws from {source} on the CPU; draw with torch on the GPU, or in data.py")
        changed = first_change(description, describe_model(net, device))
        if changed:
            raise ChangesItself(f"a pass sets {changed}; make that a local variable, or a buffer of a fixed shape")
    finally:
        torch.clear_autocast_cache()
        for store, items in stores:
            refill(store, items)
        for tensor, memory, old in before.values():
            if not torch.equal(memory, old):  # an expanded tensor cannot be written
                memory.copy_(old)
            tensor.data = memory


def stores_of(net: nn.Module, contents: Iterable[Any]) -> Iterator[Any]:
    """Each container in the model that a pass could change."""
    for module in net.modules():
        yield from (module._parameters, module._buffers, vars(module))
    for value in contents:
        if isinstance(value, (dict, set, list, deque)):
            yield value
        elif field_names(value) and hasattr(value, "__dict__"):
            yield vars(value)


def items_in(store: Any) -> list[Any]:
    """Of a dict, each key and then its value."""
    return list(itertools.chain(*store.items())) if isinstance(store, dict) else list(store)


def refill(store: Any, items: list[Any]) -> None:
    if list(map(id, items_in(store))) == list(map(id, items)):  # it may be of a frozen kind
        return
    store.clear()
    if isinstance(store, dict):
        store.update(dict(zip(items[::2], items[1::2], strict=True)))
    elif isinstance(store, set):
        store.update(items)
    else:
        store.extend(items)


def host_draws(device: torch.device) -> dict[str, int]:
    states = host_generators()
    if device.type == "cpu":  # the tests' stand-in for a graph repeats these draws
        del states["torch"]
    return {name: fingerprint(state) for name, state in states.items()}


def map_results(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Maps the tensors, in statistics too."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Statistic):
            return leaf.map(map_leaf)
        if isinstance(leaf, Tensor):
            return fn(leaf)
        if isinstance(leaf, (PLAIN, np.ndarray)):
            return leaf
        raise NoGraph(f"the model's batch or output holds a {type(leaf).__name__}, which a graph cannot refresh")

    return map_leaves(map_leaf, value)


def parts_of(value: Any) -> list[Any]:
    """Its leaves, with those inside statistics."""
    return leaves([leaf.parts if isinstance(leaf, Statistic) else leaf for leaf in leaves(value)])


# Comparing two trials


def first_difference(eager: dict[str, Any], replayed: dict[str, Any], slack: float = 0) -> str | None:
    """Names a result that differs by more than rounding, and `slack` on top."""
    gradient_sizes = {name: size_of(value) for name, value in eager.items() if name.startswith("the gradient")}
    # A gradient that should be zero, as for a bias before a norm, is all rounding.
    floor = TOLERANCE * max(gradient_sizes.values())
    for name in eager | replayed:
        ones = parts_of(eager.get(name))
        others = parts_of(replayed.get(name))
        if len(ones) != len(others):
            return name
        for one, other in zip(ones, others, strict=True):
            if name in gradient_sizes:
                same = agree(one, other, GRADIENT_TOLERANCE + slack, floor)
            else:
                same = agree(one, other, TOLERANCE + slack, 0)
            if not same:
                return name
    return None


def agree(one: Any, other: Any, tolerance: float, floor: float) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and fingerprint(one) == fingerprint(other)
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    if not torch.equal(one.isfinite(), other.isfinite()):
        return False
    return size_of(one - other) <= tolerance * size_of(one) + floor


def size_of(tensor: Tensor) -> float:
    """The norm of what is finite: fp16 may overflow, and the mean of nothing is NaN."""
    return tensor.abs().float().nan_to_num(0, 0).norm().item()
