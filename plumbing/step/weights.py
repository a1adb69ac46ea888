"""A model's tensors: which ones an EMA averages, how others are swapped in, and how a pass is undone."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.job.nested import is_finite, is_float, memory_of
from plumbing.job.ranks import WORLD_SIZE, from_rank_zero
from plumbing.job.seeds import keeping_generators

RUNNING_STATISTICS = ("running_mean", "running_var")


def buffer_places(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each buffer's full name, module and own name. Unlike named_buffers, it has those that are None for now."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name in module._buffers:
            yield f"{prefix}.{name}".lstrip("."), module, name


class WeightsToAverage(Mapping[str, Tensor]):
    """The trained parameters and the norm layers' running statistics as they are now, in float32 at least.

    Tied ones come once. No other buffer can be averaged: it may be a unit vector, a mask, a counter or a queue.
    """

    def __init__(self, model: nn.Module) -> None:
        statistics = {}
        for _, module, name in buffer_places(model):
            if name in RUNNING_STATISTICS and hasattr(module, "track_running_stats"):
                statistics[id(getattr(module, name))] = module, name
        self.sources: Record = {}
        seen = set()
        for name, value in model.state_dict(keep_vars=True).items():
            if not is_float(value) or memory_of(value) in seen:
                continue
            is_trained = isinstance(value, nn.Parameter) and value.requires_grad
            if (is_trained or id(value) in statistics) and is_finite(value):  # -inf and -inf would average to NaN
                self.sources[name] = value if is_trained else statistics[id(value)]
                seen.add(memory_of(value))

    def __getitem__(self, name: str) -> Tensor:
        source = self.sources[name]
        weight = getattr(*source) if type(source) is tuple else source  # a pass may have replaced a buffer
        return weight if weight.itemsize >= 4 else weight.float()

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)


def with_averages(model: nn.Module, averages: Record) -> Record:
    """The model's state dict, with each average under all the names of its tensor."""
    live = model.state_dict(keep_vars=True)
    by_memory = {memory_of(live[name]): average for name, average in averages.items()}
    weights = model.state_dict()
    for name, value in live.items():
        if isinstance(value, Tensor):
            weights[name] = by_memory.get(memory_of(value), weights[name])
    return weights


def fit_buffers(model: nn.Module, weights: Record) -> None:
    """Makes room for buffers that passes have resized or filled in, which load_state_dict would refuse."""
    device = next(model.parameters(), torch.empty(0)).device
    for key, module, name in buffer_places(model):
        now, wanted = getattr(module, name), weights.get(key)
        if isinstance(wanted, Tensor) and (now is None or now.shape != wanted.shape):
            setattr(module, name, wanted.to(device if now is None else now.device, copy=True))


class Buffers:
    """A model's buffers as they are now, to be put back."""

    def __init__(self, model: nn.Module) -> None:
        self.places = [(module, name, getattr(module, name)) for _, module, name in buffer_places(model)]
        self.copies = [None if buffer is None else buffer.detach().clone() for _, _, buffer in self.places]

    @torch.no_grad()
    def put_back(self, unsaved_too: bool) -> None:
        """A buffer that checkpoints leave out is often a cache, so it is left alone if it has grown."""
        for (module, name, buffer), before in zip(self.places, self.copies, strict=True):
            has_shape = getattr(getattr(module, name), "shape", None) == getattr(before, "shape", None)
            if name in module._non_persistent_buffers_set and not (unsaved_too and has_shape):
                continue
            if before is None or buffer.shape != before.shape or not can_be_written(buffer):
                setattr(module, name, before)
            else:
                setattr(module, name, buffer.copy_(before))  # the same tensor, as a graph or a tie may rest on it


def can_be_written(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference()


@contextmanager
def undoing(model: nn.Module) -> Iterator[None]:
    """Whatever happens inside, the model's state and modes and the random generators are as before it."""
    modes = [(module, module.training) for module in model.modules()]
    before = copy.deepcopy(model.state_dict())
    buffers = Buffers(model)
    try:
        with keeping_generators():
            yield
    finally:
        model.train()  # first, since a change of mode may change the weights, as LoRA's merging does
        for module, training in modes:
            module.training = training
        buffers.put_back(unsaved_too=False)
        model.load_state_dict(before)


@contextmanager
def evaluating(model: nn.Module, weights: Record) -> Iterator[None]:
    """Inside, the model is in eval mode with `weights`. A collective."""
    weights = copy.copy(weights)
    if WORLD_SIZE > 1:  # each rank has its own batch statistics, and rank 0's are the ones that a checkpoint holds
        names = [key for key, _, _ in buffer_places(model) if key in weights]
        weights.update(from_rank_zero(lambda: {name: weights[name].cpu() for name in names}))
    with undoing(model):
        fit_buffers(model, weights)
        model.load_state_dict(weights)
        model.eval()
        yield


def is_average(part: Any) -> bool:
    """An EMA, or a fork's own of that shape."""
    return hasattr(part, "averages") and isinstance(getattr(part, "model", None), nn.Module)
