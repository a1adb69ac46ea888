"""What a graph freezes of a model, and trial passes that leave no trace."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import compress, zip_longest
from operator import attrgetter, getitem, is_not, ne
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
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}


class NoGraph(Exception):
    """Says why the model cannot be replayed."""


class ChangesItself(NoGraph):
    """A pass sets something in a module, which a replay would not."""


class Snapshot:
    """A model's tensors, hooks and attributes, and what these hold. It is flat, so that map() does the looking."""

    def __init__(self, net: nn.Module, device: torch.device) -> None:
        self.stores: dict[str, Any] = {}  # all the containers
        self.places: dict[str, tuple[Any, Any]] = {}  # each value's container and key
        for path, module in net.named_modules(prefix="model"):
            for kind in ("__dict__", "_parameters", "_buffers", "_modules", *HOOKS):
                store = self.stores[f"{path}.{kind}"] = getattr(module, kind)
                self.watch(path, store, [key for key in store if key not in TORCHS_OWN])
        self.holders, self.keys = zip(*self.places.values(), strict=True)
        self.values: dict[str, Any] = {name: store[key] for name, (store, key) in self.places.items()}
        self.tensors = {name: value for name, value in self.values.items() if isinstance(value, Tensor)}
        self.memory = [tensor.data for tensor in self.tensors.values()]  # kept, so that no address is reused
        self.empty_stores = [store for store in self.stores.values() if not store]
        measures: list[tuple[Callable[[Any], Any], dict[str, Any]]] = [
            (len, {name: store for name, store in self.stores.items() if store}),
            (Tensor.data_ptr, self.tensors),
            (attrgetter("requires_grad"), self.tensors),
            (Tensor.size, {name: value for name, value in self.tensors.items() if type(value) is not nn.Parameter}),
            (frozenset, {name: value for name, value in self.values.items() if isinstance(value, set)}),
            (fingerprint, {name: value for name, value in self.values.items() if is_constant(value, device)}),
        ]
        self.readings = [(measure, things, list(map(measure, things.values()))) for measure, things in measures]

    def watch(self, path: str, store: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            name = f"{path}.{key}"
            self.places[name] = store, key
            value = store[key]
            if field_names(value):
                value = getattr(value, "__dict__", None)
            if isinstance(value, (Mapping, list, tuple, deque, set)):
                self.stores[name] = value
                if len(value) <= LONGEST_WATCHED and not isinstance(value, set):
                    self.watch(name, value, value if isinstance(value, Mapping) else range(len(value)))

    def first_change(self) -> str | None:
        if any(self.empty_stores):
            return next(name for name, store in self.stores.items() if store and name not in self.readings[0][1])
        for measure, things, old in self.readings:
            new = list(map(measure, things.values()))
            if new != old:
                return next(compress(things, map(ne, new, old)))
        are_replaced = map(is_not, map(getitem, self.holders, self.keys), self.values.values())
        for name in compress(self.values, are_replaced):
            pair = getitem(*self.places[name]), self.values[name]
            if not is_plain(pair) or repr(pair[0]) != repr(pair[1]):
                return name
        return None


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, (tuple, list)) else isinstance(value, PLAIN)


def is_constant(value: Any, device: torch.device) -> bool:
    """A few numbers on the host, which a kernel takes by value, in a tensor, an array or a dataclass with slots."""
    if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_cpu and device.type != "cpu"):
        return math.prod(value.shape) <= LONGEST_WATCHED
    return bool(field_names(value)) and not hasattr(value, "__dict__")


@contextmanager
def undoing(net: nn.Module, device: torch.device) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Undoes a pass, and raises if a replay would not do the same. Yields the model's tensors, each with a copy."""
    snapshot = Snapshot(net, device)
    stores = [(store, dict(store) if isinstance(store, Mapping) else list(store)) for store in snapshot.stores.values()]
    before = {name: (tensor, tensor.detach().clone()) for name, tensor in snapshot.tensors.items()}
    torch.clear_autocast_cache()  # a cast that is found there would be missing from the graph
    try:
        with keeping_generators():
            states = host_generators()
            yield before
            for name, state in host_generators().items():
                is_replayed = name == "torch" and device.type == "cpu"  # by the tests' stand-in for a graph
                if not is_replayed and fingerprint(state) != fingerprint(states[name]):
                    raise NoGraph(f"the model draws from {name} on the CPU; draw with torch on the GPU, or in data.py")
        changed = snapshot.first_change()
        if changed:
            raise ChangesItself(f"a pass sets {changed}; make that a local variable, or a buffer of a fixed shape")
    finally:
        torch.clear_autocast_cache()
        for store, items in stores:
            refill(store, items)
        for (tensor, old), memory in zip(before.values(), snapshot.memory, strict=True):
            if not torch.equal(memory, old):  # an expanded tensor cannot be written
                memory.copy_(old)
            tensor.data = memory


def refill(store: Any, items: Any) -> None:
    now, then = (list(map(id, each.values() if isinstance(each, Mapping) else each)) for each in (store, items))
    if now != then and isinstance(store, (dict, set, list, deque)):  # an unchanged one may be of a frozen kind
        store.clear()
        fill = store.update if isinstance(store, (dict, set)) else store.extend
        fill(items)


@contextmanager
def buffers_in_place(net: nn.Module) -> Iterator[None]:
    """Turns `self.buffer = new` into a copy, which a graph can repeat."""
    buffers = [(module, *named) for module in net.modules() for named in module.named_buffers("", False, False)]
    yield
    copies = []
    for module, name, old in buffers:
        new = getattr(module, name)
        if new is not old and new is not None and new.shape == old.shape and new.dtype == old.dtype:
            copies.append((old, new.detach().clone()))  # it may be another buffer's old tensor
            setattr(module, name, old)
    for old, new in copies:
        old.copy_(new)


def gradients_of(parameters: dict[str, Any], loss: Tensor, upstream: Tensor | None = None) -> dict[str, Tensor]:
    """For the parameters that the loss depends on. It leaves .grad alone, and DDP does not hear of it."""
    trained = {name: value for name, value in parameters.items() if value.requires_grad}
    with torch.autocast(loss.device.type, enabled=False):  # as in the loop's backward pass
        found = torch.autograd.grad(loss, list(trained.values()), upstream, allow_unused=True)
    return {name: gradient for name, gradient in zip(trained, found, strict=True) if gradient is not None}


def trial(run: Callable[[Any], Any], net: nn.Module, batch: Any, device: torch.device) -> dict[str, Any]:
    """All that a pass of `run`, which is `net` or its graph, gives and changes, by name."""
    with undoing(net, device) as before:
        with buffers_in_place(net):
            output = run(map_results(Tensor.clone, batch))
            gradients = gradients_of(dict(net.named_parameters()), output["loss"])
        outputs = {f"the output {key!r}": value for key, value in output.items()}
        changed = {f"the new value of {name}": new for name, (new, old) in before.items() if not torch.equal(new, old)}
        results = map_results(lambda tensor: tensor.detach().clone(), outputs | changed)
    return results | {f"the gradient of {name}": gradient for name, gradient in gradients.items()}


def map_results(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Maps the tensors, in statistics too. An inner function that called itself would keep `fn` in a cycle."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Statistic):
            return leaf.map(partial(map_results, fn))
        if not isinstance(leaf, (Tensor, PLAIN, np.ndarray)):
            raise NoGraph(f"the model's output holds a {type(leaf).__name__}, which a graph cannot refresh")
        return fn(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(map_leaf, value)


def parts_of(value: Any) -> list[Any]:
    """Its leaves, with those inside statistics."""
    return leaves([leaf.parts if isinstance(leaf, Statistic) else leaf for leaf in leaves(value)])


def first_difference(eager: dict[str, Any], replayed: dict[str, Any], slack: float = 0) -> str | None:
    """Names a result of two trials that differs by more than rounding, and `slack` on top."""
    gradient_sizes = {name: size_of(value) for name, value in eager.items() if name.startswith("the gradient")}
    noise = TOLERANCE * max(gradient_sizes.values())  # a gradient that should be zero is all rounding
    for name in eager | replayed:
        tolerance, floor = (GRADIENT_TOLERANCE, noise) if name in gradient_sizes else (TOLERANCE, 0)
        for one, other in zip_longest(parts_of(eager.get(name)), parts_of(replayed.get(name))):
            if not agree(one, other, tolerance + slack, floor):
                return name
    return None


def agree(one: Any, other: Any, tolerance: float, floor: float) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and fingerprint(one) == fingerprint(other)
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    return torch.equal(one.isfinite(), other.isfinite()) and size_of(one - other) <= tolerance * size_of(one) + floor


def size_of(tensor: Tensor) -> float:
    """The norm of what is finite: fp16 may overflow, and the mean of nothing is NaN."""
    return tensor.abs().float().nan_to_num(0, 0).norm().item()
