"""Accumulate, reduce, reshape and deliver dicts of metrics.

This file stands alone: importing it takes only the standard library. Part 1, the helpers, needs
nothing from the rest. Part 2 is also the command that feeds a run's metrics.jsonl to a tracker,
from any machine that sees the run's folder:

    python log_utils.py relay RUN --to wandb [--follow]
"""

from __future__ import annotations

import copy
import importlib
import importlib.util
import itertools
import json
import math
import os
import pickle
import re
import sys
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Transform = Callable[[Record], Record]
Sink = Callable[[Record], Any]

METRICS_FILE = "metrics.jsonl"


# Accumulating and reducing


def _warn(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(f"warning: {message}", file=sys.stderr, flush=True)


_warned: set[str] = set()


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warn(message)
    _warned.add(topic)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")  # a program that has an array has imported this
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def _map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Copies nested dicts and lists, with `fn` applied to all else in them."""
    if isinstance(value, dict):
        return {key: _map_leaves(fn, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_leaves(fn, item) for item in value]
    return fn(value)


def _widen(value: Any) -> Any:
    """Takes a value out of its graph, and into a type that is wide enough for long sums."""
    if _is_tensor(value):
        return value.detach().float() if value.is_mps else value.detach().double()
    if _is_numpy(value) and value.dtype.kind in "biuf":
        return value.astype(sys.modules["numpy"].promote_types(value.dtype, "int64"))
    return value


def _snapshot(value: Any) -> Any:
    """Like _widen, but always a copy: the caller may go on to change the tensor in place."""
    wide = _widen(value)
    return wide.clone() if _is_tensor(value) and wide.dtype == value.dtype else wide


def _as_tensor(value: Any, like: Any) -> Any:
    """Fills a tensor on the device, which takes no wait. clamp() takes a plain number, but may ignore a NaN."""
    return value if _is_tensor(value) else like.new_full((), value)


class Statistic:
    """A metric that knows how it combines, over steps and over ranks. It never changes once it is made."""

    def __init__(self, value: Any) -> None:
        self.parts: tuple[Any, ...] = (_snapshot(value),)

    def combine(self, a: Any, b: Any) -> Any:
        return a + b

    def with_parts(self, *parts: Any) -> Statistic:
        other = object.__new__(type(self))
        other.parts = parts
        return other

    def map(self, fn: Callable[[Any], Any]) -> Statistic:
        """Returns a like statistic with `fn` applied to each part, be it a tensor, an array or a number."""
        return self.with_parts(*[fn(part) for part in self.parts])

    def __float__(self) -> float:
        return float(self.parts[0])

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({float(self)})"


class Sum(Statistic):
    """Adds up."""


class Mean(Statistic):
    """The mean of `weight` things. With a weight of 0 it counts for nothing, even if it is NaN."""

    def __init__(self, value: Any, weight: Any = 1) -> None:
        weight = _snapshot(weight)
        if _is_tensor(weight):
            total = (weight * _widen(value)).where(weight != 0, 0)
        else:
            total = _widen(value) * float(weight) if weight else 0.0
        self.parts = total, weight

    @property
    def total(self) -> Any:
        return self.parts[0]

    @property
    def weight(self) -> Any:
        return self.parts[1]

    def __float__(self) -> float:
        return float(self.total) / float(self.weight) if self.weight else math.nan


class Max(Statistic):
    """Keeps the highest value. NaN wins, so that it is seen."""

    def combine(self, a: Any, b: Any) -> Any:
        if _is_tensor(a) or _is_tensor(b):
            return _as_tensor(a, like=b).maximum(_as_tensor(b, like=a))
        return b if b > a or math.isnan(b) else a


class Min(Statistic):
    """Keeps the lowest value. NaN wins, so that it is seen."""

    def combine(self, a: Any, b: Any) -> Any:
        if _is_tensor(a) or _is_tensor(b):
            return _as_tensor(a, like=b).minimum(_as_tensor(b, like=a))
        return b if b < a or math.isnan(b) else a


class Collect(Statistic):
    """Joins each of `tensors` along its first axis, over steps and ranks, and calls `fn` once on the wholes.

    `fn` gets what was given: tensors (on the CPU), numpy arrays or lists. It returns a number or a histogram.
    """

    def __init__(self, fn: Callable[..., Any], *tensors: Any) -> None:
        if not callable(fn) or not tensors:
            raise TypeError(
                "Collect takes a function and then its inputs, as in Collect(roc_auc_score, labels, scores)"
            )
        self.fn = fn
        self.parts = tuple(_map_leaves(_copy, _as_piece(tensor)) for tensor in tensors)

    def combine(self, a: Any, b: Any) -> Any:
        return a, b  # a tree of pairs grows in constant time, and leaves its older self as it was

    def with_parts(self, *parts: Any) -> Collect:
        other = object.__new__(type(self))
        other.fn = self.fn
        other.parts = parts
        return other

    def map(self, fn: Callable[[Any], Any]) -> Collect:
        parts = [_map_leaves(fn, _pieces(part)) for part in self.parts]
        return self.with_parts(*[tuple(pieces) for pieces in parts])

    def on_host(self) -> list[list[Any]]:
        """The pieces of each input, on the CPU, and joined where they fit."""
        inputs = []
        for part in self.parts:
            pieces = _pieces(part)
            with suppress(Exception):  # compute() meets it again, where no other rank is left waiting
                pieces = [_join(pieces)]
            inputs.append(_map_leaves(_to_host, pieces))
        return inputs

    def compute(self, ranks: list[list[list[Any]]]) -> Any:
        """Calls `fn` on what on_host() gave on each rank. Raises unless that makes a number or a histogram."""
        wholes = [_join(list(itertools.chain(*pieces))) for pieces in zip(*ranks, strict=True)]
        with warnings.catch_warnings(record=True) as complaints:
            result = self.fn(*wholes)
        if is_histogram(result):
            return result
        if isinstance(result, str) or math.isnan(result):  # newer scikit-learn warns and gives NaN
            raise ValueError(complaints[-1].message if complaints else f"the function gave {result!r}")
        for complaint in complaints:
            _warn_once(str(complaint.message), str(complaint.message))
        return float(result)

    def __float__(self) -> float:
        return float(self.compute([self.on_host()]))

    def __repr__(self) -> str:
        return f"Collect({getattr(self.fn, '__name__', self.fn)}, ...)"


def _as_piece(value: Any) -> Any:
    """A tensor, an array or a list, with a first axis. A lone value counts as one item."""
    if _is_tensor(value):
        return value if value.ndim else value[None]
    if hasattr(value, "__array__"):
        return importlib.import_module("numpy").atleast_1d(value)
    is_lone = isinstance(value, (str, Mapping)) or not isinstance(value, Iterable)
    return [value] if is_lone else list(value)


def _copy(value: Any) -> Any:
    if _is_tensor(value):
        return value.detach().clone()
    return value.copy() if _is_numpy(value) else value


def _to_host(value: Any) -> Any:
    if not _is_tensor(value):
        return value
    is_narrow = value.is_floating_point() and value.element_size() < 4  # numpy has no bfloat16
    return value.cpu().float() if is_narrow else value.cpu()


def _pieces(tree: Any) -> list[Any]:
    """The leaves of nested tuples, in order. It does not recurse: the tree is as deep as there were steps."""
    pieces = []
    stack = [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, tuple):
            stack.extend(reversed(node))
        else:
            pieces.append(node)
    return pieces


def _join(pieces: list[Any]) -> Any:
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]  # an empty one may have any shape and type
    if any(_is_tensor(piece) for piece in pieces):
        torch = sys.modules["torch"]
        return torch.cat([torch.as_tensor(piece) for piece in pieces])
    if any(_is_numpy(piece) for piece in pieces):
        return sys.modules["numpy"].concatenate(pieces)
    return list(itertools.chain.from_iterable(pieces))


def _flatten(values: Any) -> Iterator[float]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, Iterable) and not isinstance(values, str):
        for item in values:
            yield from _flatten(item)
    else:
        yield float(values)


def histogram(values: Any, bins: int = 64) -> Record:
    """Counts a tensor, an array or a list into even bins, as a plain dict. It waits for the tensor's device."""
    if not 1 <= bins <= 512:  # wandb takes no more
        raise ValueError(f"a histogram has from 1 to 512 bins, not {bins}")
    if _is_tensor(values):
        values = values.detach().cpu().to_dense().double().numpy()
    if _is_numpy(values):
        numpy = sys.modules["numpy"]
        numbers = numpy.asarray(values, "float64").ravel()
        finite = numpy.sort(numbers[numpy.isfinite(numbers)])
    else:
        numbers = list(_flatten(values))
        finite = sorted(filter(math.isfinite, numbers))
    edges = _edges(float(finite[0]), float(finite[-1]), bins) if len(finite) else []
    # A bin holds its lower edge, and the last one its upper edge too.
    starts = [bisect_left(finite, edge) for edge in edges[:-1]] + [len(finite)]
    counts = [starts[i + 1] - starts[i] for i in range(len(starts) - 1)]
    return {"type": "histogram", "edges": edges, "counts": counts, "not_finite": len(numbers) - len(finite)}


def _edges(low: float, high: float, bins: int) -> list[float]:
    if low == high:  # one bin, with a width so that it can be drawn
        margin = max(0.5, abs(low) / 1000)
        return [max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)]
    inner = {low * (1 - i / bins) + high * (i / bins) for i in range(1, bins)}  # high - low could overflow
    return [low, *sorted(edge for edge in inner if low < edge < high), high]


def is_histogram(value: Any) -> bool:
    """Whether `value` came from histogram(), also by way of JSON."""
    return isinstance(value, dict) and {"edges", "counts"} <= value.keys() and value.get("type") == "histogram"


def _kind(value: Any) -> str:
    return "histogram" if is_histogram(value) else type(value).__name__


def _add(key: str, old: Any, new: Any) -> Any:
    """Returns what `old` and `new` make together, and changes neither."""
    if new is None:
        return old
    if isinstance(new, dict) and not is_histogram(new) and (old is None or _kind(old) == _kind(new)):
        merged = copy.copy(new if old is None else old)  # of the same class, such as Counter
        for name, item in new.items():
            merged[name] = _add(f"{key}/{name}", old.get(name) if old else None, item)
        return merged
    if old is None:
        return _snapshot(new)
    if isinstance(old, Statistic) and type(old) is type(new):
        if len(old.parts) != len(new.parts):
            raise TypeError(f"{key!r} was logged with both {len(old.parts)} and {len(new.parts)} inputs")
        return old.with_parts(*map(old.combine, old.parts, new.parts))
    if isinstance(old, (Statistic, str, dict)) or isinstance(new, (Statistic, str, dict)):
        if _kind(old) != _kind(new):
            raise TypeError(f"{key!r} was logged as both {_kind(old)} and {_kind(new)}; use one kind for each key")
        return new  # of text and of histograms, the latest stays
    try:
        return old + _widen(new)
    except TypeError as error:
        raise TypeError(f"cannot add up {key!r}: {error}") from error
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot add up {key!r}: {error}") from error


def accum_log(log: Record, new: Mapping[str, Any]) -> Record:
    """Adds `new` into `log`, key by key. It never waits for a device.

    It replaces the values of `log` and never changes them, so dict(log) is a snapshot.
    """
    for key, value in new.items():
        log[key] = _add(key, log.get(key), value)
    return log


def _process_group() -> Any:
    dist = sys.modules.get("torch.distributed")  # a program that has a group has imported this
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _rank() -> int:
    dist = _process_group()
    return dist.get_rank() if dist else int(os.environ.get("RANK", 0))


def _gather(value: Any, room: int = 2048) -> list[Any]:
    """Like all_gather_object, but in one round instead of two whenever every rank's value fits in `room` bytes."""
    dist = _process_group()
    if not dist:
        return [value]
    import torch

    body = pickle.dumps(value)
    message = len(body).to_bytes(8, "big") + body[:room].ljust(room)
    device = "cpu" if "cpu" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    mine = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
    received = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(received, mine)
    messages = [part.cpu().numpy().tobytes() for part in received]
    longest = max(int.from_bytes(part[:8], "big") for part in messages)
    if longest > room:
        return _gather(value, longest)
    return [pickle.loads(part[8:]) for part in messages]


def _reduce_collect(key: str, mine: Collect | None, owner: int) -> Any:
    """A collective: the rank `owner` gets all the items, and all get its result. None if there is none."""
    ranks: list[Any] = [mine.on_host() if mine else None]
    dist = _process_group()
    is_owner = not dist or dist.get_rank() == owner
    if dist:
        received = [None] * dist.get_world_size() if is_owner else None
        dist.gather_object(ranks[0], received, dst=owner)
        ranks = received or []
    result = None
    if mine and is_owner:
        result = _compute_or_warn(key, mine, [inputs for inputs in ranks if inputs])
    result = _gather(result)[owner]
    if result is None:
        _warned.add(key)  # another rank may own it next time
    return result


def _compute_or_warn(key: str, collect: Collect, ranks: list[Any]) -> Any:
    try:
        return collect.compute(ranks)
    except Exception as error:  # a metric must not end a run
        _warn_once(key, f"{key} is left out whenever it cannot be computed, as now: {type(error).__name__}: {error}")
        return None


def _for_other_ranks(key: str, value: Any) -> Any:
    if isinstance(value, Collect):
        return Collect(len, *[[] for _ in value.parts])  # a stand-in: the function may not pickle
    if is_histogram(value):
        return value
    try:
        statistic = value if isinstance(value, Statistic) else Mean(float(_widen(value)))
        return statistic.map(float)
    except (TypeError, ValueError, RuntimeError) as error:
        hint = "add it to the record after reduce_log" if isinstance(value, (str, dict)) else error
        # Returned and not raised: the other ranks would be left waiting, with no word of the cause.
        return ValueError(f"cannot reduce {key!r} to one number, as it is a {_kind(value)} on rank {_rank()}; {hint}")


_inside_sink = ContextVar("inside_sink", default=False)


def reduce_log(log: Mapping[str, Any]) -> Record:
    """Combines every rank's log into floats and histograms. A collective: all ranks must call it."""
    if _inside_sink.get():
        raise RuntimeError(
            "reduce_log was called inside a sink, which runs on rank 0 alone and would wait for "
            "the others forever; call log_fn(reduce_log(log)) on every rank instead"
        )
    rank_logs = _gather({key: _for_other_ranks(key, value) for key, value in log.items() if value is not None})
    total: Record = {}
    for rank_log in rank_logs:
        for value in rank_log.values():
            if isinstance(value, ValueError):
                raise value
        accum_log(total, rank_log)
    results = {}
    for key, value in total.items():
        owner = next(rank for rank, rank_log in enumerate(rank_logs) if key in rank_log)
        if isinstance(value, Collect):
            result = _reduce_collect(key, log.get(key), owner)
        elif is_histogram(value):
            result = rank_logs[owner][key]
        else:
            result = float(value)
        if result is not None:
            results[key] = result
    return results


# Reshaping and delivering


def _matches(key: str, *globs: str) -> bool:
    return any(key == glob or fnmatchcase(key, glob) for glob in globs)


def _calculate(fn: Callable[..., Any], *values: Any) -> Any:
    """Calls `fn`, and gives inf or NaN where a tensor would but Python's floats raise."""
    try:
        return fn(*values)
    except OverflowError:
        return math.inf
    except ZeroDivisionError:
        return math.nan
    except ValueError as error:
        if re.match("math domain error|expected a .*(input|number).*, got|cannot convert float NaN", str(error)):
            return math.nan
        raise


def maybe_transform(glob: str, fn: Callable[[Any], Any]) -> Transform:
    """Applies `fn` to the value of each key that matches. None or a histogram stays, if `fn` cannot take it."""

    def apply(value: Any) -> Any:
        try:
            return _calculate(fn, value)
        except Exception:
            if value is None or is_histogram(value):
                return value
            raise

    return lambda record: {k: apply(v) if _matches(k, glob) else v for k, v in record.items()}


def include(*globs: str) -> Transform:
    """Keeps only the keys that match."""
    return lambda record: {k: v for k, v in record.items() if _matches(k, *globs)}


def exclude(*globs: str) -> Transform:
    """Drops the keys that match."""
    return lambda record: {k: v for k, v in record.items() if not _matches(k, *globs)}


def rename(mapping: Mapping[str, str]) -> Transform:
    """Gives keys new names, given as {old: new}."""
    return lambda record: {mapping.get(k, k): v for k, v in record.items()}


def derive(key: str, fn: Callable[..., Any], *sources: str) -> Transform:
    """Adds `key` as `fn` of the values of `sources`, if all are there and none is None."""

    def transform(record: Record) -> Record:
        values = [record.get(source) for source in sources]
        if any(value is None for value in values):
            return dict(record)
        return {**record, key: _calculate(fn, *values)}

    return transform


def compose(*fns: Callable[[Record], Any]) -> Callable[[Record], Any]:
    """Chains transforms left to right. The last may be a sink."""

    def chain(record: Record) -> Any:
        result = dict(record)
        for stage, fn in enumerate(fns):
            try:
                result = fn(result)
            except (AttributeError, TypeError) as error:
                if isinstance(result, Mapping):
                    raise
                raise TypeError(
                    f"stage {stage} of compose returned {type(result).__name__}, which the next cannot take "
                    f"({error}); only the last may be a sink, and make_log_fn takes several"
                ) from error
        return result

    return chain


def make_log_fn(*sinks: Sink) -> Callable[[Record], None]:
    """Returns a function that hands each sink its own copy of a record, on global rank 0 only."""

    def log_fn(record: Record) -> None:
        if _rank() != 0:
            return
        token = _inside_sink.set(True)
        try:
            for sink in sinks:
                sink(_map_leaves(lambda value: value, record))
        finally:
            _inside_sink.reset(token)

    return log_fn


def _plain(key: str, value: Any) -> Any:
    """Turns a statistic, a tensor or an array into Python's own values. It sees this rank's share alone."""
    if isinstance(value, Collect):
        return _compute_or_warn(key, value, [value.on_host()])
    if isinstance(value, Statistic):
        return float(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _strict_json(value: Any, key: str = "") -> Any:
    value = _plain(key, value)
    if isinstance(value, Mapping):
        return {name: _strict_json(item, name) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict_json(item, key) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def jsonl_sink(run_dir: os.PathLike[str] | str) -> Sink:
    """A sink that appends to the run's metrics.jsonl, with null for numbers that are not finite."""

    def append(record: Record) -> None:
        if record is None:
            raise TypeError("jsonl_sink takes a dict, not None")
        line = json.dumps(_strict_json(record), default=str)
        path = Path(os.fspath(run_dir), METRICS_FILE)  # anew each time: run_dir may name another folder by now
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:  # closing makes the line visible to other NFS clients
            file.write(f"{line}\n".encode())

    return append


def __getattr__(name: str) -> Any:
    """Finds the names of the relay and the trackers in log_relay/."""
    if not name.startswith("_"):
        return getattr(importlib.import_module("log_relay"), name)
    raise AttributeError(name)


if __name__ == "__main__":
    sys.exit(__getattr__("main")())
