"""Accumulate, reduce, reshape and deliver dicts of metrics.

This file stands alone: importing it takes only the standard library. Part 1, the helpers, needs
nothing from the rest. Part 2 is also the command that feeds a run's metrics.jsonl to a tracker,
from any machine that sees the run's folder:

    python log_utils.py relay RUN --to wandb [--follow]
"""

from __future__ import annotations

import argparse
import copy
import html
import importlib
import importlib.util
import io
import itertools
import json
import math
import mmap
import os
import pickle
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import warnings
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

Record = dict[str, Any]
Transform = Callable[[Record], Record]
Sink = Callable[[Record], Any]
Tracker = Callable[[Path, Record], AbstractContextManager[Sink]]

METRICS_FILE = "metrics.jsonl"
CONFIG_FILE = "config.json"
JOB_FILE = "job.json"
LOCK_FILE = "train.lock"
EXIT_WAIT_SECONDS = 20  # for trackers at the end of a job; torchrun allows 30 after a signal
WANDB_UPLOAD_SECONDS = 60
FIRST_PORTION = 32  # records of a backlog; each later portion has four times as many
SILENCE_SECONDS = 600  # without a record, after which a job on another machine may be taken for killed


# Part 1: the helpers. They need nothing from part 2, which you may cut off.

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


# Part 2: the run's folder, the trackers and the relay.

# The record on disk


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync_to_disk(partial)
        partial.replace(path)
        with suppress(OSError):  # some mounts cannot sync a folder
            sync_to_disk(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def try_lock(path: Path) -> bool:
    """Locks `path` until this process ends, however it ends. False if another one holds it."""
    import fcntl  # here, so that the helpers above import on Windows too

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        # Unlike flock, lockf does not pass to forked children, which may outlive a kill.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return False
    except OSError as error:
        _warn(f"cannot lock {path} ({error.strerror}); make sure that nothing else writes there")
    return True


def _parse_record(line: bytes) -> Record | None:
    with suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int and line.endswith(b"\n"):
            return record
    return None


def rewind_metrics(run_dir: Path, step: int) -> Record:
    """Moves what follows `step` into metrics.abandoned.jsonl. Returns the last record that stays.

    It reads from the end, so its cost does not grow with the log.
    """
    last = None
    with (run_dir / METRICS_FILE).open("a+b") as file:
        if not (end := file.tell()):
            return {}
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_COPY) as log:
            while end and last is None:
                start = log.rfind(b"\n", 0, end - 1) + 1
                record = _parse_record(log[start:end])
                if record and record["step"] <= step:
                    last = record
                else:
                    end = start
            tail = log[end:]
        if tail:
            abandoned = run_dir / "metrics.abandoned.jsonl"
            with abandoned.open("ab") as aside:
                aside.write(tail.removesuffix(b"\n") + b"\n")
            sync_to_disk(abandoned)
            file.truncate(end)
    return last or {}


# The job's note: its command and how it ended, for relays on any machine


KILLED = 128 + 9  # the exit code of a job that could not note its own


@dataclass
class Job:
    """Set `exit_code` before leaving: 0 for a clean end, 1 for an error, 128 plus the signal for a preemption."""

    exit_code: int = 0


def _inode(path: Path) -> int | None:
    """Tells a file from a later one of the same name, as long as the first is held open."""
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _write_json(path: Path, content: Record) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content).encode())


def _read_json(path: Path) -> Record:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}


@contextmanager
def _noted(run_dir: Path, job: Job) -> Iterator[None]:
    """Writes job.json on entry, and adds the exit code on leaving. It never fails a job."""
    note = {
        "command": [sys.executable, *sys.argv],
        "program": os.path.abspath(sys.argv[0]),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": time.time(),
        "exit_code": None,
    }
    lock = None
    with suppress(OSError):
        if try_lock(run_dir / LOCK_FILE):  # relays see by this lock that the job lives; taking it twice is fine
            lock = _inode(run_dir / LOCK_FILE)
            _write_json(run_dir / JOB_FILE, note)
    try:
        yield
    except SystemExit as error:
        job.exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    except BaseException as error:
        job.exit_code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        raise
    finally:
        with suppress(OSError, ValueError):
            owns_folder = _inode(run_dir / LOCK_FILE) == lock and _read_json(run_dir / JOB_FILE) == note
            if owns_folder:
                _write_json(run_dir / JOB_FILE, note | {"exit_code": int(job.exit_code)})


def _runs_here(job: Record) -> bool:
    return job.get("host") == socket.gethostname()


def _is_alive(run_dir: Path, job: Record) -> bool:
    if _runs_here(job) and job["pid"] == os.getpid():
        return True  # closing the lock's file, below, would release our own lock
    try:
        with (run_dir / LOCK_FILE).open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)  # only asks, so it never turns a starting job away
    except (BlockingIOError, PermissionError):
        return True
    except OSError:  # this mount has no locks
        with suppress(OSError):
            if _runs_here(job):
                os.kill(job["pid"], 0)
                return True
    return False


def read_job(run_dir: Path) -> Record:
    """The note of the folder's latest job, or {}. Its exit_code is None while it runs, and KILLED if it vanished."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged note must not hold back the records
        job = _read_json(run_dir / JOB_FILE)
        if job["exit_code"] is None and not _is_alive(run_dir, job):
            ended_meanwhile = _read_json(run_dir / JOB_FILE) != job
            return read_job(run_dir) if ended_meanwhile else job | {"exit_code": KILLED}
        return job
    return {}


# Trackers. Leaving one without an error promises that all it was given has been delivered.


class _StartOver(RuntimeError):
    """The tracker has none of what it was sent, so the relay sends the whole log again."""


class _TryAgain(ConnectionError):
    """The tracker's own helper process has died, so the relay opens the tracker once more."""


def _wandb_job_settings(job: Record) -> Record:
    """wandb describes the process that calls it, unless it is told of another."""
    if not job:
        return {}
    program = Path(job["program"])
    settings = {
        "program": str(program),
        "program_abspath": str(program),
        "program_relpath": os.path.relpath(program) if program.is_relative_to(Path.cwd()) else program.name,
        "x_executable": job["command"][0],
        "host": os.environ.get("WANDB_HOST") or job["host"],
        "x_disable_machine_info": not _runs_here(job),
    }
    if _runs_here(job) and job["exit_code"] is None:
        return settings | {"x_stats_pid": job["pid"]}
    return settings | {"x_disable_stats": True}


def _open_wandb_run(run_dir: Path, config: Record) -> Any:
    import wandb

    identity_file = run_dir / "wandb_run.json"
    known = _read_json(identity_file)
    if known.get("entity") == known.get("project") == "dummy":  # an older relay kept this from a disabled run
        identity_file.unlink()
        raise _StartOver("wandb was disabled when this run was sent")
    env = os.environ.get
    run_id = env("WANDB_RUN_ID") or known.get("id")
    project = config.get("train", {}).get("project") or env("WANDB_PROJECT") or known.get("project")
    has_name = known.get("id") or env("WANDB_SWEEP_ID")
    job = read_job(run_dir)
    own_argv = sys.argv
    if job:
        sys.argv = job["command"][1:]  # wandb has no setting for the arguments
    try:
        run = wandb.init(
            id=run_id,
            entity=env("WANDB_ENTITY") or known.get("entity") or None,
            project=project or None,
            name=env("WANDB_NAME") or (None if has_name else run_dir.name),
            dir=run_dir,
            config=config,
            resume="allow",
            settings=wandb.Settings(
                console="off", finish_timeout=WANDB_UPLOAD_SECONDS, stop_fn=lambda: None, **_wandb_job_settings(job)
            ),
        )
    except wandb.Error as error:
        if "previously created and deleted" not in str(error):
            raise
        if run_id != known.get("id"):
            raise RuntimeError(f"the wandb run {run_id} was deleted; unset WANDB_RUN_ID, or change it") from error
        _write_json(identity_file, known | {"id": None})
        raise _StartOver(f"the wandb run {run_id} was deleted") from error
    finally:
        sys.argv = own_argv
    _write_json(identity_file, {"id": run.id, "entity": run.entity, "project": run.project})
    return run


def _finish_wandb_run(run: Any, exit_code: int) -> None:
    """Raises unless all is delivered. finish() only warns of a timeout or a refusal."""
    import wandb

    client_log = Path(run.settings.log_internal)
    started = time.monotonic()
    try:
        run.finish(exit_code=exit_code)
    except ConnectionError as error:  # as when a scheduler signals every process of a job
        with suppress(ConnectionError):
            wandb.teardown()
        raise _TryAgain("wandb-core has died") from error
    if time.monotonic() - started >= WANDB_UPLOAD_SECONDS:
        raise TimeoutError(f"the upload did not end within {WANDB_UPLOAD_SECONDS} s")
    with suppress(FileNotFoundError), client_log.open("rb") as lines:
        if any(b"filestream: fatal error" in line for line in lines):
            raise RuntimeError(f"the server refused the upload; see {client_log}")


def _is_summed_up(record: Record, summary: Record) -> bool:
    """Whether the server has this record already, by its summary of the last rows."""
    if not all(isinstance(record.get(key), (int, float)) and key in summary for key in ("step", "time")):
        return False
    if (record["step"], record["time"]) == (summary["step"], summary["time"]):  # a step may have several records
        has_keys = all(key in summary for key, value in record.items() if value is not None)
        numbers = [key for key, value in record.items() if isinstance(value, (int, float))]
        return has_keys and all(summary[key] == record[key] for key in numbers)
    return record["step"] <= summary["step"] and record["time"] <= summary["time"]


@contextmanager
def wandb_tracker(run_dir: Path, config: Record) -> Iterator[Sink]:
    """Sends records to Weights & Biases. One folder is one wandb run, however often it resumes."""
    import wandb

    mode = wandb.setup().settings.mode
    if mode == "disabled":  # such a run has a made-up identity, which must not be kept
        yield lambda record: None
        return
    needs_key = mode == "online" and wandb.run is None  # login() fails once a run is open, even a dead one
    if needs_key and not wandb.login(prompt=False, verify=False):
        raise RuntimeError("no API key; run `wandb login` or set WANDB_API_KEY")
    run = _open_wandb_run(run_dir, config)
    # wandb drops a row whose own step does not rise, so ours is a metric and the charts' axis.
    run.define_metric("*", step_metric="step")
    next_row = 0
    arrived = {}
    if run.resumed:
        run.log({}, commit=False)  # run.step reads 0 until something is logged
        next_row = run.step
        # After a kill, the server has rows that the ledger lacks. Its summary names the last, unless it is ahead.
        arrived = dict(run.summary) if run.summary.get("_step", next_row) < next_row else {}

    def media(path: Path) -> Any:
        kinds = {
            wandb.Image: (".png", ".jpg", ".jpeg"),
            wandb.Video: (".gif", ".mp4", ".webm"),
            wandb.Audio: (".wav", ".mp3", ".flac"),
        }
        for kind, suffixes in kinds.items():
            if path.suffix.lower() in suffixes:
                return kind(str(path))
        if path.suffix.lower() in (".txt", ".md"):
            return wandb.Html(f"<pre>{html.escape(path.read_text('utf-8', 'replace'))}</pre>")
        return path.name

    def for_wandb(key: str, value: Any) -> Any:
        if isinstance(value, Statistic):  # a loop may use this as its own sink
            value = _plain(key, value)
        if not is_histogram(value):
            return value
        return wandb.Histogram(np_histogram=(value["counts"], value["edges"])) if value["counts"] else None

    def send(record: Record) -> None:
        nonlocal next_row
        if _is_summed_up(record, arrived):
            return
        record = {key: for_wandb(key, value) for key, value in record.items()}
        if isinstance(record.get("sample"), str):
            record["sample"] = _read_sample(media, record["sample"])
        if isinstance(record.get("time"), (int, float)) and record["time"] > 1e9:  # a date, and not a duration
            record.setdefault("_timestamp", record["time"])
        row = max(next_row, record["step"])
        run.log(record, step=row, commit=True)
        next_row = row + 1

    exit_code = 1
    try:
        yield send
        exit_code = read_job(run_dir).get("exit_code") or 0
    finally:
        _finish_wandb_run(run, exit_code)


# Whether the line before the record in hand has the same step. Only a relay can tell that from a redone step.
_continues_step: ContextVar[bool] = ContextVar("continues_step", default=False)


@contextmanager
def tensorboard_tracker(run_dir: Path, config: Record) -> Iterator[Sink]:
    """Writes TensorBoard's event files into the run's tensorboard/ folder, without torch."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def text(tag: str, content: str) -> Any:
        return text_pb(tag, textwrap.indent(content, "    ")).value[0]  # indented: not Markdown

    def media(path: Path) -> Any:
        if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".gif"):
            image = Summary.Image(encoded_image_string=path.read_bytes())
            return Summary.Value(tag="sample", image=image)
        is_text = path.suffix.lower() in (".txt", ".md")
        return text("sample", path.read_text("utf-8", "replace") if is_text else path.name)

    def drawn(tag: str, edges: list[float], counts: list[int]) -> Any:
        bars = HistogramProto(min=edges[0], max=edges[-1], num=sum(counts), bucket_limit=edges[1:], bucket=counts)
        return Summary.Value(tag=tag, histo=bars)

    writer = EventFileWriter(str(run_dir / "tensorboard"), max_queue_size=1000, flush_secs=2)
    last_step = math.inf

    def send(record: Record) -> None:
        nonlocal last_step
        step = record["step"]
        wall_time = record.get("time") or time.time()
        values = []
        if step < last_step:  # START erases what was written from its step on
            stale_from = step + 1 if _continues_step.get() else step
            start = SessionLog(status=SessionLog.START)
            writer.add_event(Event(step=stale_from, wall_time=wall_time, session_log=start))
            values.append(text("config", json.dumps(config, indent=2, ensure_ascii=False)))
        last_step = step
        for key, value in exclude("step", "time")(record).items():
            value = _plain(key, value)  # a loop may use this as its own sink
            if isinstance(value, (int, float)):
                values.append(Summary.Value(tag=key, simple_value=value))
            elif isinstance(value, str):
                values.append(_read_sample(media, value) if key == "sample" else text(key, value))
            elif is_histogram(value) and value["counts"]:
                values.append(drawn(key, value["edges"], value["counts"]))
        writer.add_event(Event(step=step, wall_time=wall_time, summary=Summary(value=filter(None, values))))

    try:
        yield send
    finally:
        writer.close()


def _read_sample(read: Callable[[Path], Any], path: str) -> Any:
    try:
        return read(Path(path))
    except Exception as error:  # one damaged sample must not hold back every later record
        _warn(f"skipped the sample {path}: {error}")
        return None


BUILT_IN_TRACKERS: dict[str, Tracker] = {"wandb": wandb_tracker, "tensorboard": tensorboard_tracker}


class TrackerNotFoundError(ValueError):
    """A mistyped tracker, or one whose package is missing."""


def load_tracker(name: str) -> Tracker:
    if name in BUILT_IN_TRACKERS:
        if importlib.util.find_spec(name) is None:
            raise TrackerNotFoundError(f"tracker {name} needs its package: pip install {name}")
        return BUILT_IN_TRACKERS[name]
    if not re.fullmatch(r"\w[\w.]*:\w+", name):
        raise TrackerNotFoundError(
            f"unknown tracker {name!r}; use none, {', '.join(BUILT_IN_TRACKERS)} or module:factory"
        )
    module, factory = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), factory)
    except (ImportError, AttributeError) as error:
        raise TrackerNotFoundError(
            f"tracker {name}: {error}; check the spelling, or pip install what is missing"
        ) from error


def parse_trackers(names: str) -> list[str]:
    """Splits a value of --trackers, and raises TrackerNotFoundError for one that cannot exist."""
    chosen = dict.fromkeys(name.strip() for name in names.split(","))
    trackers = [name for name in chosen if name.lower() not in ("", "none")]
    for name in trackers:
        try:
            load_tracker(name)
        except TrackerNotFoundError:
            raise
        except Exception:  # any other fault is the relay's to report: it must not stop a run
            continue
    return trackers


# The relay


def _tail_log(path: Path) -> Iterator[tuple[int, bytes, bytes] | None]:
    """Yields (number, line, checksum of the log so far), or None while there is no whole new line.

    It starts again from line 1 when the log is rolled back.
    """
    offset, number, checksum, previous = 0, 0, 0, b""
    while True:
        lines = []
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset - len(previous))
            lines = file.readlines(len(previous) + 2**16)
        if previous and (not lines or lines.pop(0) != previous):
            offset, number, checksum, previous = 0, 0, 0, b""
        elif not lines or not lines[0].endswith(b"\n"):
            yield None
        else:
            for previous in (line for line in lines if line.endswith(b"\n")):
                offset, number = offset + len(previous), number + 1
                checksum = zlib.crc32(previous, checksum)
                yield number, previous, checksum.to_bytes(4, "big")


@dataclass
class _Relay:
    """Feeds a run's log to one tracker. A ledger holds a checksum for each line that the tracker has."""

    run_dir: Path
    name: str
    following: bool
    belongs_to_job: bool
    interrupted: threading.Event
    deadline: float = math.inf  # for the last record, so that there is time left to close the tracker
    backlog_bytes: int = 0
    portion: int = FIRST_PORTION
    folder_inode: int | None = None
    is_done: bool = False

    def run(self) -> bool:
        try:
            self.deliver()
        except (Exception, SystemExit) as error:
            if self.has_lost_folder():
                _warn(f"tracker {self.name} stopped, as {self.run_dir} was moved or removed")
            else:
                _warn_undelivered(self.run_dir, self.name, f"{type(error).__name__}: {error}")
            return False
        return True

    def deliver(self) -> None:
        while not any((self.run_dir / file).exists() for file in (CONFIG_FILE, METRICS_FILE)):
            if not self.following or self.interrupted.wait(0.2):
                return
        self.folder_inode = os.fstat(os.open(self.run_dir, os.O_RDONLY)).st_ino  # left open: see _inode
        if self.belongs_to_job:
            with suppress(FileNotFoundError):
                self.backlog_bytes = (self.run_dir / METRICS_FILE).stat().st_size
        destination = self.destination()
        folder = self.run_dir / "relay"
        folder.mkdir(exist_ok=True)
        while not try_lock(folder / f"{destination}.lock"):
            if not self.belongs_to_job:
                raise RuntimeError("another relay is sending this run there; stop that one first")
            time.sleep(0.2)
        may_retry = True
        while not (self.is_done or self.interrupted.is_set()):
            try:
                self.session(folder / f"{destination}.sent", folder / f"{destination}.job")
            except _TryAgain:
                if not may_retry or self.interrupted.is_set():
                    raise
                may_retry = False
                self.is_done = False
            except _StartOver as cause:
                self.is_done = False
                for ledger in (destination, self.name):  # offline, the ledger of the server is as wrong
                    (folder / f"{ledger}.sent").unlink(missing_ok=True)
                _warn(f"{cause}; sending all records again, to a new run")

    def destination(self) -> str:
        """The ledger's name. What wandb took while offline or disabled, its server still lacks."""
        if self.name != "wandb":
            return self.name.replace(":", "-")
        mode = importlib.import_module("wandb").setup().settings.mode
        return "wandb" if mode == "online" else f"wandb-{mode}"

    def has_lost_folder(self) -> bool:
        return self.folder_inode not in (None, _inode(self.run_dir))

    def check_folder(self) -> None:
        if self.has_lost_folder():  # what stands there now is another job's
            raise FileNotFoundError(self.run_dir)

    def session(self, ledger_path: Path, outcome_path: Path) -> None:
        """Opens the tracker, sends the records that it lacks, closes it, and notes what it now has."""
        told = {}
        with suppress(ValueError):
            told = _read_json(outcome_path)
        failure = None
        with tempfile.TemporaryFile(dir=ledger_path.parent) as ledger:
            with suppress(FileNotFoundError), ledger_path.open("rb") as earlier:
                shutil.copyfileobj(earlier, ledger)
            records = self.unsent_records(ledger, told)
            first = list(itertools.islice(records, 1))
            if not first:
                return
            with load_tracker(self.name)(self.run_dir, _read_json(self.run_dir / CONFIG_FILE)) as sink:
                try:
                    for record in filter(None, itertools.chain(first, records)):
                        sink(record)
                except Exception as error:  # what it took before this may yet be delivered
                    failure = error
                self.check_folder()
                job = read_job(self.run_dir)  # before the tracker reads it, so that we never count a later one
            # Only now: until a tracker has closed well, its records may sit in a queue.
            with atomic_write(ledger_path) as file:
                ledger.seek(0)
                shutil.copyfileobj(ledger, file)
        if failure:
            raise failure
        if job.get("exit_code") is not None:
            _write_json(outcome_path, job)

    def is_over(self, job: Record) -> bool:
        """Some mounts show no lock to other machines, and there a living job looks killed."""
        if job.get("exit_code") != KILLED or _runs_here(job):
            return job.get("exit_code") is not None
        files = [self.run_dir / JOB_FILE, self.run_dir / METRICS_FILE]
        return time.time() - max(file.stat().st_mtime for file in files if file.exists()) > SILENCE_SECONDS

    def unsent_records(self, ledger: IO[bytes], told: Record) -> Iterator[Record | None]:
        """Yields None to open the tracker without a record, and ends when it should close.

        A record enters the ledger when the next is asked for. `told` is the last outcome that the tracker learned.
        """
        config = _read_json(self.run_dir / CONFIG_FILE)
        opened_for = None  # the job's note as it was when the tracker opened
        last_round = not self.following
        job_has_ended = False
        sent = 0
        offset = 0
        line = b""
        step_before = None
        for entry in _tail_log(self.run_dir / METRICS_FILE):
            if self.interrupted.is_set():
                return

            if entry is None:  # no new line
                self.check_folder()
                job = read_job(self.run_dir)
                has_outcome = job.get("exit_code") is not None
                should_open = job != told if has_outcome else not last_round
                if should_open and opened_for is None:
                    opened_for = job
                    yield None
                self.is_done = last_round
                has_new_settings = _read_json(self.run_dir / CONFIG_FILE) != config
                if last_round or job_has_ended or has_new_settings:
                    return
                self.interrupted.wait(0.2)
                # These two count after one more round, which finds the records that the job wrote as it ended.
                last_round = not self.following
                job_has_ended = opened_for is not None and (job != opened_for or self.is_over(job))
                continue

            line_before = line
            number, line, checksum = entry
            if number == 1:
                self.check_folder()
                if offset:  # the log was rolled back
                    return
            offset += len(line)
            place = ledger.seek(len(checksum) * (number - 1))
            if ledger.read(len(checksum)) == checksum:
                continue
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"not done in {EXIT_WAIT_SECONDS} s; the next relay goes on from line {number}")
            if sent == self.portion and offset <= self.backlog_bytes:
                self.portion *= 4  # closing now keeps this much, even if the rest does not get through in time
                return

            record = _parse_record(line)
            if record:
                if opened_for is None:
                    opened_for = read_job(self.run_dir)
                if step_before is None:
                    step_before = (_parse_record(line_before) or {}).get("step")
                _continues_step.set(step_before == record["step"])
                step_before = record["step"]
                yield self.with_full_sample_path(record)
                sent += 1
            else:
                _warn(f"skipped line {number} of {self.run_dir / METRICS_FILE}: it is damaged")
            ledger.seek(place)
            ledger.write(checksum)

    def with_full_sample_path(self, record: Record) -> Record:
        if (sample := record.pop("sample", None)) is not None:
            with suppress(OSError, TypeError, ValueError, RuntimeError):
                path = (self.run_dir / sample).resolve()
                if path.is_relative_to(self.run_dir) and path.is_file():
                    return {**record, "sample": str(path)}
            _warn(f"skipped the sample {sample!r}: it is not a file inside {self.run_dir}")
        return record


def _relay_arguments(run_dir: Path, name: str) -> list[str]:
    return [os.path.abspath(__file__), "relay", str(run_dir.resolve()), "--to", name]


def _warn_undelivered(run_dir: Path, name: str, cause: str) -> None:
    command = shlex.join(["python", *_relay_arguments(run_dir, name)])
    _warn(f"tracker {name} stopped ({cause}). No record is lost; deliver the rest with: {command}")


@contextmanager
def background_relays(run_dir: os.PathLike[str] | str, trackers: list[str], note_job: bool = False) -> Iterator[Job]:
    """Follows the run's log into each tracker, and on exit gives them a bounded time to finish.

    Each has its own process, so none can take the loop's GIL, its random numbers or its life.
    With `note_job`, rank 0 keeps job.json, from which any relay learns the job's command and outcome.
    """
    folder = Path(run_dir).absolute()
    job = Job()
    with ExitStack() as stack:
        relays: dict[str, subprocess.Popen[bytes]] = {}
        stack.callback(_wait_for_relays, folder, relays)  # runs last, so that the relays find the outcome
        if note_job and _rank() == 0:
            stack.enter_context(_noted(folder, job))
        for name in trackers:
            relays[name] = subprocess.Popen(
                [sys.executable, *_relay_arguments(folder, name), "--until-stdin"],
                stdin=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        yield job


def _wait_for_relays(run_dir: Path, relays: dict[str, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    for relay in relays.values():
        assert relay.stdin
        with suppress(OSError), relay.stdin:
            relay.stdin.write(b"\n")  # closing is not enough: forked children share the pipe
    for name, relay in relays.items():
        with suppress(subprocess.TimeoutExpired):
            relay.wait(max(0, deadline - time.monotonic()))
        if relay.returncode not in (0, _EXIT_WARNED):
            with suppress(OSError):
                os.killpg(relay.pid, signal.SIGKILL)
            late = relay.returncode in (None, -signal.SIGALRM)
            cause = f"not done after {EXIT_WAIT_SECONDS} s" if late else "its process died"
            _warn_undelivered(run_dir, name, cause)
            relay.wait()


_EXIT_WARNED = 75  # sysexits' EX_TEMPFAIL


class _Terminal(io.FileIO):
    """Drops what a closed terminal no longer takes, so that no tracker fails over a print."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def _outlive_the_terminal() -> None:
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with suppress(OSError):  # it may be closed
            terminal = _Terminal(descriptor, "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(terminal, errors="backslashreplace", line_buffering=True))


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Sends a tracker the records of a run that it lacks.", allow_abbrev=False
    )
    parser.add_argument("command", choices=["relay"])
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--to", required=True, help="wandb, tensorboard or module:factory; or a,b")
    parser.add_argument("--follow", action="store_true", help="keep up with a run until stopped")
    parser.add_argument("--until-stdin", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    _outlive_the_terminal()
    try:
        trackers = [args.to] if args.until_stdin else parse_trackers(args.to)
    except TrackerNotFoundError as error:
        parser.error(str(error))
    if not (args.run / METRICS_FILE).exists() and not args.until_stdin:
        if not args.follow:
            parser.error(f"{args.run} has no {METRICS_FILE}; check the path, or wait with --follow")
        print(f"waiting for a run in {args.run}", flush=True)

    interrupted = threading.Event()
    following = args.follow or args.until_stdin
    relays = [_Relay(args.run.resolve(), name, following, args.until_stdin, interrupted) for name in trackers]

    def interrupt(number: int, frame: object) -> None:
        interrupted.set()
        if number != signal.SIGHUP:  # a closing terminal sends that one twice
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(EXIT_WAIT_SECONDS)  # ends the process even if the tracker hangs

    def finish_with_the_job() -> None:
        os.read(0, 1)  # returns when the job says so, or dies
        for relay in relays:
            relay.deadline = time.monotonic() + 0.75 * EXIT_WAIT_SECONDS
            relay.following = False
        signal.alarm(EXIT_WAIT_SECONDS)

    stop_signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        stop_signals.append(signal.SIGHUP)
    for number in stop_signals:
        # A signal to the whole job must leave its relay alive, to send the last record.
        signal.signal(number, (lambda *_: None) if args.until_stdin else interrupt)
    if args.until_stdin:
        threading.Thread(target=finish_with_the_job, daemon=True).start()
    with ThreadPoolExecutor(max(1, len(trackers))) as pool:
        delivered = list(pool.map(_Relay.run, relays))
    return 0 if all(delivered) else _EXIT_WARNED


if __name__ == "__main__":
    sys.exit(main())
