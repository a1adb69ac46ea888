"""A model's tensors: which ones an EMA averages, and how others are swapped in for a look."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.job.console import fail, warn
from plumbing.job.nested import checksum, fingerprint, is_dense, is_finite, is_float, local, memory_of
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

    def __init__(self, model: nn.Module, once_trained: Collection[str] = ()) -> None:
        statistics = {}
        for _, module, name in buffer_places(model):
            if name in RUNNING_STATISTICS and hasattr(module, "track_running_stats"):
                statistics[id(getattr(module, name))] = module, name
        self.sources: Record = {}
        seen = set()
        for name, value in model.state_dict(keep_vars=True).items():
            if not is_float(value) or memory_of(value) in seen:
                continue
            is_trained = isinstance(value, nn.Parameter) and (value.requires_grad or name in once_trained)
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


class Averages:
    """The base of an EMA: float32 copies of the weights to average, and a state dict that loads into the model."""

    def __init__(self, model: nn.Module, enabled: bool = True) -> None:
        self.model = model
        self.enabled = enabled
        self.live: Mapping[str, Tensor] = {}
        self.averages: dict[str, Tensor] = {}
        self.take_in()

    def take_in(self, once_trained: Collection[str] = ()) -> None:
        """Starts to average the weights that have been unfrozen."""
        known = self.averages
        self.live = WeightsToAverage(self.model, {*known, *once_trained}) if self.enabled else {}
        self.averages = {name: known[name] if name in known else self.live[name].detach().clone() for name in self.live}
        weights = list(self.live.values())
        are_lasting = all(type(weight) is nn.Parameter for weight in weights)  # no buffer, shard or float32 copy
        self.lasting_pairs = (list(self.averages.values()), weights) if are_lasting else None

    def pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        """The averages, and the model's weights in the same order."""
        if self.lasting_pairs:
            return self.lasting_pairs
        return list(map(local, self.averages.values())), [local(self.live[name]) for name in self.averages]

    def state_dict(self) -> Record:
        return with_averages(self.model, self.averages)

    def load_state_dict(self, weights: Record) -> None:
        """After the model's. A frozen weight whose average differs from it has been trained."""
        others = {name: p for name, p in self.model.named_parameters() if name not in self.averages and is_dense(p)}
        if self.enabled:
            self.take_in([name for name, p in others.items() if name in weights and not is_copy(weights[name], p)])
        for name, average in self.averages.items():
            average.copy_(weights[name])


def is_copy(saved: Tensor, weight: Tensor) -> bool:
    return saved.dtype == weight.dtype and torch.equal(saved.to(weight.device), weight)


def check_digests(weights: Record, digests: dict[str, int], path: Any) -> None:
    for name, digest in digests.items():
        if name not in weights or fingerprint(weights[name]) != digest:
            fail(
                f"{path} was saved without the frozen {name}, which build_model and --init-from now give otherwise; "
                "bring back the code, --seed and files that its run began with"
            )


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
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        model.train(modes[0][1])  # an override may change the weights, as LoRA's merging does
        for module, training in modes:
            module.training = training


@contextmanager
def evaluating(model: nn.Module, weights: Record, alone: bool = False) -> Iterator[None]:
    """Inside, the model is in eval mode with `weights`. Then it and the generators are as before. A collective."""
    weights = copy.copy(weights)
    names = [key for key, _, _ in buffer_places(model) if key in weights]
    if WORLD_SIZE > 1 and not alone:  # each rank has its own batch statistics, and a checkpoint holds rank 0's
        weights.update(from_rank_zero(lambda: {name: weights[name].cpu() for name in names}))
    with keeping_state(model, swapped=weights):
        fit_buffers(model, weights)
        model.load_state_dict(weights)
        with in_eval_mode(model):
            yield


@contextmanager
def keeping_state(model: nn.Module, swapped: Record) -> Iterator[None]:
    """Copies the buffers, and only those parameters that are swapped or known to change. The rest it watches."""
    restless = [m for m in model.modules() if type(m).train is not nn.Module.train or getattr(m, "max_norm", None)]
    changing = {id(parameter) for module in restless for parameter in module.parameters(recurse=False)}
    before = model.state_dict()
    watched = {}
    copies: dict[Any, Any] = {}  # so that tied weights are copied once
    for name, value in model.state_dict(keep_vars=True).items():
        stays = isinstance(value, nn.Parameter) and name in swapped and memory_of(swapped[name]) == memory_of(value)
        if stays and id(value) not in changing:
            watched[name] = checksum(value)
        else:
            before[name] = copy.deepcopy(before[name], copies)
    buffers = Buffers(model)
    try:
        with keeping_generators():
            yield
    finally:
        buffers.put_back(unsaved_too=False)
        model.load_state_dict(before)
    for name in [name for name in watched if checksum(before[name]) != watched[name]][:1]:
        warn(f"validating or sampling has changed {name}; change it only if self.training, or make it a buffer")


def is_average(part: Any) -> bool:
    """An EMA, or a fork's own of that shape."""
    return hasattr(part, "averages") and isinstance(getattr(part, "model", None), nn.Module)
