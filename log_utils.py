"""Accumulate, reduce, reshape and deliver dicts of metrics. Copied alone, it needs only the standard library.

With log_relay/ beside it, `python log_utils.py relay RUN --to wandb` feeds a run's metrics.jsonl to a tracker.
"""

import copy
import html
import importlib.util
import json
import math
import mmap
import os
import pickle
import re
import sys
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Transform = Callable[[Record], Record]
Sink = Callable[[Record], Any]
Folder = os.PathLike[str] | str
METRICS_FILE = "metrics.jsonl"
WANDB_FILE = "wandb_run.json"


def accum_log(log: Record, new: Mapping[str, Any]) -> Record:
    """Adds `new` into `log`, key by key, and never waits for a device. dict(log) is a snapshot."""
    for key, value in new.items():
        log[key] = _add(key, log.get(key), value)
    return log


def maybe_transform(glob: str, fn: Callable[[Any], Any]) -> Transform:
    """Applies `fn` to the value of each key that matches. None or a histogram stays, if `fn` cannot take it."""

    def apply(value: Any) -> Any:
        if value is None or is_histogram(value):
            with suppress(Exception):
                return _calculate(fn, value)
            return value
        return _calculate(fn, value)

    return lambda record: {k: apply(v) if _matches(k, glob) else v for k, v in record.items()}


def make_log_fn(*sinks: Sink) -> Callable[[Record], None]:
    """Returns a function that hands each sink its own copy of a record, on global rank 0 only."""
    _warned.set(frozenset())  # a new run gets its own warnings

    def log_fn(record: Record) -> None:
        token = _inside_sink.set(True)
        try:
            for sink in sinks if _rank() == 0 else ():
                sink(_map_leaves(lambda value: value, record))
        finally:
            _inside_sink.reset(token)

    return log_fn


def reduce_log(log: Mapping[str, Any]) -> Record:
    """Combines every rank's log into floats and histograms. A collective: all ranks must call it."""
    if _inside_sink.get():
        raise RuntimeError("reduce_log would hang in a sink, which runs on rank 0 alone; call log_fn(reduce_log(log))")
    rank_logs = _gather({key: _for_other_ranks(key, value) for key, value in log.items() if value is not None})
    total: Record = {}
    for rank_log in rank_logs:
        for value in rank_log.values():
            if isinstance(value, ValueError):
                raise value
        accum_log(total, rank_log)
    results = {}
    for key, value in total.items():
        owner = [key in rank_log for rank_log in rank_logs].index(True)
        if isinstance(value, Collect):
            results[key] = _reduce_collect(key, log.get(key), owner)
        else:
            results[key] = rank_logs[owner][key] if is_histogram(value) else float(value)
    return {key: result for key, result in results.items() if result is not None}


def jsonl_sink(run_dir: os.PathLike[str] | str) -> Sink:
    """A sink that appends to the run's metrics.jsonl, with null for numbers that are not finite."""

    def append(record: Record) -> None:
        with_nans = json.dumps(dict(record), default=lambda value: _plain(value, otherwise=str))
        line = json.dumps(json.loads(with_nans, parse_constant=lambda _: None))
        path = Path(os.fspath(run_dir), METRICS_FILE)  # anew each time: run_dir may name another folder by now
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:  # closing makes the line visible to other NFS clients
            file.write(f"{line}\n".encode())

    return append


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
        return dict(record) if any(value is None for value in values) else {**record, key: _calculate(fn, *values)}

    return transform


def compose(*fns: Callable[[Record], Any]) -> Callable[[Record], Any]:
    """Chains transforms left to right. The last may be a sink."""

    def composed(record: Record) -> Any:
        result = dict(record)
        for stage, fn in enumerate(fns):
            try:
                result = fn(result)
            except (AttributeError, TypeError) as error:
                if isinstance(result, Mapping):
                    raise
                cause = f"stage {stage} of compose returned {_kind(result)}, which the next cannot take ({error})"
                raise TypeError(f"{cause}; only the last may be a sink, and make_log_fn takes several") from error
        return result

    return composed


class Statistic:
    """A metric that knows how it combines, over steps and over ranks. It never changes once it is made."""

    def __init__(self, value: Any) -> None:
        self.parts: tuple[Any, ...] = (_wide_copy(value),)

    def combine(self, a: Any, b: Any) -> Any:
        return a + b

    def with_parts(self, *parts: Any) -> Any:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, parts=parts)
        return other

    def map(self, fn: Callable[[Any], Any]) -> Any:
        """Returns a like statistic with `fn` applied to each part, be it a tensor, an array or a number."""
        return self.with_parts(*map(fn, self.parts))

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

    total = property(lambda self: self.parts[0])
    weight = property(lambda self: self.parts[1])

    def __init__(self, value: Any, weight: Any = 1) -> None:
        value, weight = _wide_copy(value), _wide_copy(weight)
        if _is_tensor(weight):
            self.parts = (weight * value).where(weight.bool(), 0), weight
        else:
            self.parts = (value * float(weight) if weight else 0.0), weight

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
    """Joins each of `tensors` along its first axis, over steps and ranks, and calls `fn` once on the wholes."""

    def __init__(self, fn: Callable[..., Any], *tensors: Any) -> None:
        if not callable(fn) or not tensors:
            raise TypeError("Collect takes a function and then its inputs: Collect(roc_auc_score, labels, scores)")
        self.fn = fn
        self.parts = tuple(_map_leaves(_copy, _with_first_axis(tensor)) for tensor in tensors)

    def combine(self, a: Any, b: Any) -> Any:
        return a, b  # a tree of pairs grows in constant time, and leaves its older self as it was

    def map(self, fn: Callable[[Any], Any]) -> Any:
        return self.with_parts(*[tuple(_map_leaves(fn, _pieces(part))) for part in self.parts])

    def on_host(self) -> list[list[Any]]:
        """The pieces of each input, on the CPU, and joined where they fit."""
        inputs = [_pieces(part) for part in self.parts]
        with suppress(Exception):  # compute() meets it again, where no other rank is left waiting
            inputs = [[_join(pieces)] for pieces in inputs]
        return _map_leaves(_to_host, inputs)

    def compute(self, ranks: list[list[list[Any]]]) -> Any:
        """Calls `fn` on what on_host() gave on each rank. Raises unless that makes a number or a histogram."""
        wholes = [_join(list(chain(*pieces))) for pieces in zip(*ranks, strict=True)]
        with warnings.catch_warnings(record=True) as complaints:
            result = self.fn(*wholes)
        if not is_histogram(result) and (isinstance(result, str) or math.isnan(result)):  # scikit-learn warns why
            raise ValueError(complaints[-1].message if complaints else f"the function gave {result!r}")
        for complaint in complaints:
            _warn(str(complaint.message), once_for=str(complaint.message))
        return result if is_histogram(result) else float(result)

    def __float__(self) -> float:
        return float(self.compute([self.on_host()]))

    def __repr__(self) -> str:
        return f"Collect({getattr(self.fn, '__name__', self.fn)}, ...)"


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
        numbers = _flatten(values)
        finite = sorted(filter(math.isfinite, numbers))
    edges = sorted({float(extreme) for extreme in [*finite[:1], *finite[-1:]]})
    if len(edges) == 1:  # one bin, with a width so that it can be drawn
        margin = max(0.5, abs(edges[0]) / 1000)
        edges = [max(edges[0] - margin, -sys.float_info.max), min(edges[0] + margin, sys.float_info.max)]
    elif edges:
        low, high = edges
        inner = {low * (1 - i / bins) + high * (i / bins) for i in range(1, bins)}  # high - low could overflow
        edges = [low, *sorted(edge for edge in inner if low < edge < high), high]
    starts = [bisect_left(finite, edge) for edge in edges[:-1]]  # the last bin holds its upper edge too
    counts = [end - start for start, end in pairwise([*starts, len(finite)])]
    return {"type": "histogram", "edges": edges, "counts": counts, "not_finite": len(numbers) - len(finite)}


def is_histogram(value: Any) -> bool:
    """Whether `value` came from histogram(), also by way of JSON."""
    return isinstance(value, dict) and {"edges", "counts"} <= value.keys() and value.get("type") == "histogram"


# A run's folder


def parse_record(line: bytes) -> Record:
    """Reads one line of metrics.jsonl. A damaged line gives {}."""
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int and line.endswith(b"\n"):
            return record
    return {}


def rewind_log(run_dir: Folder, step: int) -> Record:
    """Moves what follows `step` to metrics.abandoned.jsonl. Returns the last record that stays, or {}."""
    with Path(run_dir, METRICS_FILE).open("a+b") as file:
        end = file.tell()
        if not end:
            return {}
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_COPY) as log:
            while end:  # backwards, so that the cost does not grow with the log
                start = log.rfind(b"\n", 0, end - 1) + 1
                record = parse_record(log[start:end])
                if record and record["step"] <= step:
                    break
                end = start
            tail = log[end:]
        if tail:
            with Path(run_dir, "metrics.abandoned.jsonl").open("ab") as abandoned:
                abandoned.write(tail.removesuffix(b"\n") + b"\n")
                abandoned.flush()
                os.fsync(abandoned.fileno())
            file.truncate(end)
    return record if end else {}


def file_inside(run_dir: Folder, name: Any) -> Path | None:
    """The file that a record names. A run's folder may be a stranger's, so nothing outside it counts."""
    with suppress(OSError, TypeError, ValueError, RuntimeError):
        path = Path(run_dir, name).resolve()
        if path.is_relative_to(Path(run_dir).resolve()) and path.is_file():
            return path
    _warn(f"skipped the sample {name!r}: it is not a file inside {run_dir}")
    return None


# Secrets

HIDDEN = "<hidden>"
_CREDENTIAL = (  # how the name of one ends; pad_token and prompt_key are none
    r"(?:(?<![a-z0-9][_-])(?<![a-z0-9])token"
    r"|(?:hf|huggingface|hub|api|auth|access|bearer|refresh|session)[_-]?token"
    r"|(?:api|access|secret|private|wandb)[_-]?key|secret|password|passwd)"
)
_SECRETS_IN_TEXT = [  # each follows its pattern's group
    r"(://[^/\s:@]*:)(?!\d+/)[^\s@]++[^\s/]*(?=@)",  # ://user:SECRET@host
    r"(https?://)(?:[^/\s:@]+|[\w-]{20,}:[^/\s@]*)(?=@)",  # https://SECRET@host
    r"([?&](?:key|sig|[\w-]*(?:token|signature))=)[^&\s'\"]+",  # ?signature=SECRET
    rf"({_CREDENTIAL}(?:=|['\"]: ?['\"]))[^&\s'\"]+",  # password=SECRET, or 'password': 'SECRET'
]


def hide_secrets(value: Any, name: str = "") -> Any:
    """Copies a text, or nested dicts and lists, with HIDDEN in the place of each secret. `name` is the value's."""
    if isinstance(value, dict):
        return {hide_secrets(key): hide_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):  # in a command, a flag names the next word
        names = [word if re.fullmatch(r"--[\w.-]+", str(word)) else name for word in [name, *value]]
        items = [hide_secrets(item, item_name) for item, item_name in zip(value, names, strict=False)]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str) or not value:
        return value
    if value.startswith("--"):
        flag, equals, text = value.partition("=")
        if re.fullmatch(r"--[\w.-]+", flag):
            return flag + equals + hide_secrets(text, flag)
    if re.search(rf"{_CREDENTIAL}$", name, re.IGNORECASE):
        return HIDDEN
    text = value
    for secret in sorted(_secrets_in_environment(), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for pattern in _SECRETS_IN_TEXT:
        text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
    return value if text == value else text  # a StrEnum stays one


def _secrets_in_environment() -> Iterator[str]:
    for name, text in os.environ.items():
        if re.search(rf"{_CREDENTIAL}$", name, re.IGNORECASE) and len(text) >= 8:
            yield text
        elif name.upper().endswith(("TOKEN", "_KEY")) and re.fullmatch(r"[^\s<\[/]\S{11,}", text):
            yield text  # and not <|endoftext|>, or a path


# Weights & Biases


@contextmanager
def wandb_sink(run_dir: Folder, config: Record) -> Iterator[Sink]:
    """Yields a sink that sends records to wandb from this process. If wandb fails, the caller goes on without it."""
    run = None

    @contextmanager
    def surviving() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _warn(f"wandb failed ({error}); {METRICS_FILE} has every record", once_for="wandb")

    def send(record: Record) -> None:
        if run:
            with surviving():
                run.log(wandb_row(run_dir, record))

    with surviving():
        run = open_wandb_run(run_dir, config, sys.argv, init_timeout=30, finish_timeout=15)
    exit_code = 1
    try:
        yield send
        exit_code = 0
    finally:
        if run:
            with surviving():
                run.finish(exit_code)


def open_wandb_run(run_dir: Folder, config: Record, command: list[str], **settings: Any) -> Any:
    """Starts or resumes the folder's one wandb run. It never prompts, and sends no code and nothing of git's."""
    import wandb

    mode = wandb.setup().settings.mode
    if mode == "online" and wandb.run is None and not wandb.login(prompt=False, verify=False):
        raise RuntimeError("no API key; run `wandb login` or set WANDB_API_KEY")
    identity_file = Path(run_dir, WANDB_FILE)
    known = json.loads(identity_file.read_bytes()) if identity_file.exists() else {}
    env = os.environ.get
    has_name = known.get("id") or env("WANDB_SWEEP_ID")
    own_argv = sys.argv
    sys.argv = hide_secrets(command)  # wandb has no setting for the arguments
    try:
        run = wandb.init(
            id=env("WANDB_RUN_ID") or known.get("id"),
            entity=env("WANDB_ENTITY") or known.get("entity") or None,
            project=config.get("train", {}).get("project") or env("WANDB_PROJECT") or known.get("project") or None,
            name=env("WANDB_NAME") or (None if has_name else Path(run_dir).resolve().name),
            dir=Path(run_dir),
            config=hide_secrets(config),
            resume="allow",
            save_code=False,
            settings=wandb.Settings(disable_git=True, console="off", stop_fn=lambda: None, **settings),
        )
    finally:
        sys.argv = own_argv
    if mode != "disabled":  # such a run's identity is made up
        partial = identity_file.with_suffix(".partial")
        partial.write_text(json.dumps({"id": run.id, "entity": run.entity, "project": run.project}))
        partial.replace(identity_file)
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back, as ours does at a resume
    return run


def wandb_row(run_dir: Folder, record: Record) -> Record:
    """The record in wandb's own types."""
    import wandb

    row = {key: _plain(value) if isinstance(value, Statistic) else value for key, value in record.items()}
    for key, value in row.items():
        if is_histogram(value):
            row[key] = wandb.Histogram(np_histogram=(value["counts"], value["edges"])) if value["counts"] else None
    if isinstance(row.get("sample"), str) and (path := file_inside(run_dir, row.pop("sample"))):
        try:
            row["sample"] = _wandb_media(path)
        except Exception as error:  # one damaged sample must not hold back the numbers
            _warn(f"skipped the sample {path}: {error}")
    return row


def _wandb_media(path: Path) -> Any:
    import wandb

    match path.suffix.lower():
        case ".png" | ".jpg" | ".jpeg":
            return wandb.Image(str(path))
        case ".gif" | ".mp4" | ".webm":
            return wandb.Video(str(path))
        case ".wav" | ".mp3" | ".flac":
            return wandb.Audio(str(path))
        case ".txt" | ".md":
            return wandb.Html(f"<pre>{html.escape(path.read_text('utf-8', 'replace'))}</pre>")
    return path.name


# The machinery. It never imports torch or numpy: a program that has a tensor or an array has done so.

_inside_sink = ContextVar("inside_sink", default=False)
_warned: ContextVar[frozenset[str]] = ContextVar("warned", default=frozenset())


def _add(key: str, old: Any, new: Any) -> Any:
    """Returns what `old` and `new` make together, and changes neither."""
    if isinstance(new, Statistic) and type(old) is type(new):
        if len(old.parts) != len(new.parts):
            raise TypeError(f"{key!r} was logged with both {len(old.parts)} and {len(new.parts)} inputs")
        return old.with_parts(*map(old.combine, old.parts, new.parts))
    if new is None:
        return old
    if isinstance(new, dict) and not is_histogram(new) and (old is None or _kind(old) == _kind(new)):
        merged = copy.copy(new if old is None else old)  # of the same class, such as Counter
        for name, item in new.items():
            merged[name] = _add(f"{key}/{name}", old.get(name) if old else None, item)
        return merged
    if old is None:
        return _wide_copy(new)
    if isinstance(old, (Statistic, str, dict)) or isinstance(new, (Statistic, str, dict)):
        if _kind(old) != _kind(new):
            raise TypeError(f"{key!r} was logged as both {_kind(old)} and {_kind(new)}; use one kind for each key")
        return new  # of text and of histograms, the latest stays
    try:
        return old + _wide_copy(new)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot add up {key!r}: {error}") from error


def _wide_copy(value: Any) -> Any:
    """Copies a value out of its graph, into a type that is wide enough for long sums, if its device has one."""
    if _is_tensor(value):
        torch = sys.modules["torch"]
        lacks_float64 = value.is_mps or (value.is_xpu and not torch.xpu.get_device_properties(value.device).has_fp64)
        return value.detach().to(dtype=torch.float32 if lacks_float64 else torch.float64, copy=True)
    if _is_numpy(value) and value.dtype.kind in "biuf":
        return value.astype(sys.modules["numpy"].promote_types(value.dtype, "int64"))
    return value


def _for_other_ranks(key: str, value: Any) -> Any:
    if isinstance(value, Collect):
        return Collect(len, *[[] for _ in value.parts])  # a stand-in: the function may not pickle
    if is_histogram(value):
        return value
    try:
        return value.map(float) if isinstance(value, Statistic) else Mean(float(_wide_copy(value)))
    except (TypeError, ValueError, RuntimeError) as error:
        hint = "add it to the record after reduce_log" if isinstance(value, (str, dict)) else error
        # Returned and not raised: the other ranks would be left waiting, with no word of the cause.
        return ValueError(f"cannot reduce {key!r} to one number, as it is a {_kind(value)} on rank {_rank()}; {hint}")


def _gather(value: Any, room: int = 2048) -> list[Any]:
    """Like all_gather_object, at half its cost: one round, not two, if every rank's value fits in `room` bytes."""
    torch, dist = sys.modules.get("torch"), _distributed()
    if not (torch and dist):
        return [value]
    body = pickle.dumps(value)
    message = bytearray(len(body).to_bytes(8) + body[:room].ljust(room))
    device = "cpu" if "cpu" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    received = torch.empty(dist.get_world_size(), len(message), dtype=torch.uint8, device=device)
    dist.all_gather(list(received), torch.frombuffer(message, dtype=torch.uint8).to(device))
    messages = [row.tobytes() for row in received.cpu().numpy()]
    longest = max(int.from_bytes(row[:8]) for row in messages)
    return _gather(value, longest) if longest > room else [pickle.loads(row[8:]) for row in messages]


def _reduce_collect(key: str, mine: Collect | None, owner: int) -> Any:
    """A collective: the rank `owner` gets all the items, and all get its result. None if there is none."""
    items = mine.on_host() if mine else None
    ranks = [items]
    if dist := _distributed():
        ranks = [None] * dist.get_world_size() if dist.get_rank() == owner else []
        dist.gather_object(items, ranks, dst=owner)
    result = _gather(_compute_or_warn(key, mine, ranks) if mine and ranks else None)[owner]
    if result is None:
        _warned.set(_warned.get() | {key})  # another rank may own it next time
    return result


def _compute_or_warn(key: str, collect: Collect, ranks: list[Any]) -> Any:
    try:
        return collect.compute([inputs for inputs in ranks if inputs])
    except Exception as error:  # a metric must not end a run
        _warn(f"{key} is left out whenever it cannot be computed: {type(error).__name__}: {error}", once_for=key)


def _distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _rank() -> int:
    return _distributed().get_rank() if _distributed() else int(os.environ.get("RANK", 0))


def _with_first_axis(value: Any) -> Any:
    if _is_tensor(value):
        return value if value.ndim else value[None]
    if hasattr(value, "__array__"):
        return importlib.import_module("numpy").atleast_1d(value)
    return [value] if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable) else list(value)


def _copy(value: Any) -> Any:
    return value.detach().clone() if _is_tensor(value) else copy.copy(value)


def _to_host(value: Any) -> Any:
    if _is_tensor(value) and value.is_floating_point() and value.element_size() < 4:  # numpy has no bfloat16
        return value.cpu().float()
    return value.cpu() if _is_tensor(value) else value


def _pieces(tree: Any) -> list[Any]:
    """The leaves of nested tuples, in order. It does not recurse: the tree is as deep as there were steps."""
    pieces, stack = [], [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, tuple):
            stack.extend(reversed(node))
        else:
            pieces.append(node)
    return pieces


def _join(pieces: list[Any]) -> Any:
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]  # an empty one may have any shape and type
    if any(map(_is_tensor, pieces)):
        return sys.modules["torch"].cat([sys.modules["torch"].as_tensor(piece) for piece in pieces])
    return sys.modules["numpy"].concatenate(pieces) if any(map(_is_numpy, pieces)) else list(chain(*pieces))


def _flatten(values: Any) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    is_nested = isinstance(values, Iterable) and not isinstance(values, str)
    return [number for item in values for number in _flatten(item)] if is_nested else [float(values)]


def _calculate(fn: Callable[..., Any], *values: Any) -> Any:
    """Calls `fn`, and gives inf or NaN where a tensor would but Python's floats raise."""
    try:
        return fn(*values)
    except (OverflowError, ZeroDivisionError) as error:
        return math.inf if isinstance(error, OverflowError) else math.nan
    except ValueError as error:
        if re.match("math domain error|expected a .*(input|number).*, got|cannot convert float NaN", str(error)):
            return math.nan
        raise


def _plain(value: Any, otherwise: Callable[[Any], Any] = lambda value: value) -> Any:
    """Turns a statistic, a tensor or an array into Python's own values. It sees this rank's share alone."""
    if isinstance(value, Collect):
        return _compute_or_warn(repr(value), value, [value.on_host()])
    if isinstance(value, (Statistic, Mapping)):
        return float(value) if isinstance(value, Statistic) else dict(value)
    return value.tolist() if hasattr(value, "tolist") else otherwise(value)


def _map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Copies nested dicts and lists, with `fn` applied to all else in them."""
    if isinstance(value, dict):
        return {key: _map_leaves(fn, item) for key, item in value.items()}
    return [_map_leaves(fn, item) for item in value] if isinstance(value, list) else fn(value)


def _matches(key: str, *globs: str) -> bool:
    return any(key == glob or fnmatchcase(key, glob) for glob in globs)


def _kind(value: Any) -> str:
    return "histogram" if is_histogram(value) else type(value).__name__


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def _as_tensor(value: Any, like: Any) -> Any:
    return value if _is_tensor(value) else like.new_full((), value)  # filling, unlike copying, takes no wait


def _warn(message: str, once_for: str | None = None) -> None:
    if once_for not in _warned.get():
        with suppress(OSError):  # the terminal may be gone
            print(f"warning: {message}", file=sys.stderr, flush=True)
    if once_for is not None:
        _warned.set(_warned.get() | {once_for})


_IN_LOG_RELAY = """main background_relays Job read_job KILLED wandb_tracker tensorboard_tracker Tracker load_tracker
parse_trackers TrackerNotFoundError BUILT_IN_TRACKERS atomic_write sync_to_disk try_lock rewind_metrics CONFIG_FILE
JOB_FILE LOCK_FILE EXIT_WAIT_SECONDS WANDB_UPLOAD_SECONDS SILENCE_SECONDS FIRST_PORTION"""
_COPY_LOG_RELAY = "the relay and the trackers are in the folder log_relay/; copy it beside log_utils.py too"


def __getattr__(name: str) -> Any:
    """Finds the names of the relay and the trackers in log_relay/."""
    forwarded = _IN_LOG_RELAY.split() if importlib.util.find_spec("log_relay") else []
    if name == "__all__":
        return [own for own in globals() if not own.startswith("_")] + forwarded
    if name in forwarded:
        return getattr(importlib.import_module("log_relay"), name)
    if name in _IN_LOG_RELAY.split():
        _warn(f"no {name}: {_COPY_LOG_RELAY}")  # an import statement would drop the text of an error
    raise AttributeError(f"module 'log_utils' has no attribute {name!r}")


if __name__ == "__main__":
    sys.exit(__getattr__("main")() if importlib.util.find_spec("log_relay") else f"error: {_COPY_LOG_RELAY}")
