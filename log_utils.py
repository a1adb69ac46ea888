"""Accumulate, reduce, reshape and deliver dicts of metrics. Copied alone, it needs only the standard library.

Tensors and arrays work, though it imports neither torch nor numpy: a program that has one has done so.
With log_relay/ beside it, `python log_utils.py relay RUN --to wandb` feeds a run's metrics.jsonl to a tracker.
"""

import copy
import html
import importlib.util
import json
import math
import mmap
import os
import re
import runpy
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from fnmatch import fnmatchcase
from functools import reduce
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Transform = Callable[[Record], Record]
Sink = Callable[[Record], Any]
Folder = os.PathLike[str] | str
METRICS_FILE = "metrics.jsonl"
_is_in_a_sink = ContextVar("is_in_a_sink", default=False)


def accum_log(log: Record, new: Mapping[str, Any]) -> Record:
    """Adds `new` into `log`, key by key, and never waits for a device. dict(log) is a snapshot."""
    for key, value in new.items():
        try:
            log[key] = _add(log.get(key), value)
        except Exception as error:
            error.add_note(f"while adding up {key!r}, which must be of one kind and shape")
            raise
    return log


def reduce_log(log: Mapping[str, Any]) -> Record:
    """Combines every rank's log into floats and histograms. A collective: all ranks must call it, so no sink may."""
    if _is_in_a_sink.get():
        raise RuntimeError("reduce_log is a collective, and only rank 0 runs a sink; call log_fn(reduce_log(log))")
    rank_logs = _all_gather({key: _for_other_ranks(key, value) for key, value in log.items() if value is not None})
    total: Record = {}
    for rank_log in rank_logs:
        for value in rank_log.values():
            if isinstance(value, ValueError):
                raise value
        accum_log(total, rank_log)
    results = {}
    for key, value in total.items():
        first_rank = [key in rank_log for rank_log in rank_logs].index(True)
        if isinstance(value, Collect):
            results[key] = _reduce_collect(key, log.get(key), first_rank)
        else:
            results[key] = rank_logs[first_rank][key] if is_histogram(value) else float(value)
    return {key: result for key, result in results.items() if result is not None}


def make_log_fn(*sinks: Sink) -> Callable[[Record], None]:
    """Returns a function that hands each sink its own copy of a record, on global rank 0 only."""

    def log_fn(record: Record) -> None:
        if global_rank() == 0:
            context = copy_context()
            context.run(_is_in_a_sink.set, True)
            for sink in sinks:
                context.run(sink, _map_leaves(lambda value: value, record))

    return log_fn


# Transforms: each makes a new record from a record


def maybe_transform(glob: str, fn: Callable[[Any], Any]) -> Transform:
    """Applies `fn` to the value of each key that matches, unless that is None or a histogram."""

    def apply(value: Any) -> Any:
        return value if value is None or is_histogram(value) else _calculate(fn, value)

    return lambda record: {k: apply(v) if _matches(k, glob) else v for k, v in record.items()}


def derive(key: str, fn: Callable[..., Any], *sources: str) -> Transform:
    """Adds `key` as `fn` of the values of `sources`, if all are there and none is None."""

    def transform(record: Record) -> Record:
        values = [record.get(source) for source in sources]
        return dict(record) if any(value is None for value in values) else {**record, key: _calculate(fn, *values)}

    return transform


def include(*globs: str) -> Transform:
    """Keeps only the keys that match."""
    return lambda record: {k: v for k, v in record.items() if _matches(k, *globs)}


def exclude(*globs: str) -> Transform:
    """Drops the keys that match."""
    return lambda record: {k: v for k, v in record.items() if not _matches(k, *globs)}


def rename(mapping: Mapping[str, str]) -> Transform:
    """Gives keys new names, given as {old: new}."""
    return lambda record: {mapping.get(k, k): v for k, v in record.items()}


def compose(*fns: Callable[[Record], Any]) -> Callable[[Record], Any]:
    """Chains transforms left to right. The last may be a sink."""
    return lambda record: reduce(lambda result, fn: fn(result), fns, dict(record))


def _matches(key: str, *globs: str) -> bool:
    return any(key == glob or fnmatchcase(key, glob) for glob in globs)


def _calculate(fn: Callable[..., Any], *values: Any) -> Any:
    """Gives inf or NaN where a tensor would but floats raise, so that exp(800) or log(0) ends no run."""
    try:
        return fn(*values)
    except OverflowError:
        return math.inf
    except (ZeroDivisionError, ValueError):
        if all(isinstance(value, (int, float)) for value in values):
            return math.nan
        raise


# Statistics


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

    def __float__(self) -> float:
        return float(self.parts[0])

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
        self.parts = (_map_leaves(_copy, [_with_first_axis(tensor) for tensor in tensors]),)

    def combine(self, a: Any, b: Any) -> Any:
        return a, b  # a tree of pairs grows in constant time, and leaves its older self as it was

    def batches_on_host(self) -> list[list[Any]]:
        """The inputs of each call, in order, on the CPU. Those that fit are joined first, to copy them at once."""
        batches, stack = [], list(self.parts)
        while stack:  # no recursion: the tree is as deep as there were steps
            node = stack.pop()
            if isinstance(node, tuple):
                stack.extend(reversed(node))
            else:
                batches.append(node)
        with suppress(TypeError, ValueError, RuntimeError):  # met again later, where no other rank is left waiting
            batches = [_join_batches(batches)]
        return _map_leaves(_to_host, batches)

    def __float__(self) -> float:
        return float(self.fn(*_join_batches(self.batches_on_host())))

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
    edges = _even_edges(float(finite[0]), float(finite[-1]), bins) if len(finite) else []
    starts = [bisect_left(finite, edge) for edge in edges[:-1]]  # the last bin holds its upper edge too
    counts = [end - start for start, end in pairwise([*starts, len(finite)])]
    return {"type": "histogram", "edges": edges, "counts": counts, "not_finite": len(numbers) - len(finite)}


def is_histogram(value: Any) -> bool:
    """Whether `value` came from histogram(), also by way of JSON."""
    return isinstance(value, dict) and {"edges", "counts"} <= value.keys() and value.get("type") == "histogram"


def _even_edges(low: float, high: float, bins: int) -> list[float]:
    if low == high:  # one bin, with a width so that it can be drawn
        margin = max(0.5, abs(low) / 1000)
        return [max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)]
    inner = {low * (1 - i / bins) + high * (i / bins) for i in range(1, bins)}  # high - low could overflow
    return [low, *sorted(edge for edge in inner if low < edge < high), high]


# metrics.jsonl


def jsonl_sink(run_dir: Folder) -> Sink:
    """A sink that appends to the run's metrics.jsonl, with null for numbers that are not finite."""

    def append(record: Record) -> None:
        with_nans = json.dumps(dict(record), default=_to_json)  # dict(), or a sink before this one would give null
        line = json.dumps(json.loads(with_nans, parse_constant=lambda _: None))
        Path(run_dir).mkdir(parents=True, exist_ok=True)
        with Path(run_dir, METRICS_FILE).open("ab") as file:  # closing makes the line visible to other NFS clients
            file.write(f"{line}\n".encode())

    return append


def _to_json(value: Any) -> Any:
    if isinstance(value, Statistic):
        return float(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parse_record(line: bytes) -> Record:
    """Reads one line of metrics.jsonl. One that is torn, damaged or nested more than 32 deep gives {}."""
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        is_whole = line.endswith(b"\n") and isinstance(record, dict) and type(record.get("step")) is int
        is_flat = line.count(b"{") + line.count(b"[") <= 32  # which spares most lines the slow look
        if is_whole and (is_flat or _depth(record) <= 32):
            return record
    return {}


def _depth(value: Any) -> int:
    if not isinstance(value, (dict, list)):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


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


def read_sample(run_dir: Folder, name: Any, read: Callable[[Path], Any]) -> Any:
    """What `read` makes of the file that a record names, or None: one bad sample must not hold back the numbers."""
    try:
        path = Path(run_dir, name).resolve()
        if not (path.is_relative_to(Path(run_dir).resolve()) and path.is_file()):  # the log may be a stranger's
            raise FileNotFoundError(f"it is not a file inside {run_dir}")
        return read(path)
    except Exception as error:
        warn(f"skipped the sample {name!r}: {error}")


# Secrets

HIDDEN = "<hidden>"
_CREDENTIAL = (  # how the name of one ends
    r"(?:(?:hf|huggingface|hub|gitlab|api|auth|access|bearer|refresh|session)[_-]?token"
    r"|(?:api|access|secret|private|wandb)[_-]?key|secret|password|passwd)"
)
_ASSIGNED = r"(?:=|['\"]: ?['\"])"  # name=value, or 'name': 'value'
_SECRETS_IN_TEXT = [  # each follows its pattern's group
    r"(://[^/\s:@]*:)(?!\d+/)[^\s@]++[^\s/]*(?=@)",  # ://user:SECRET@host
    r"(https?://)(?:[^/\s:@]+|[\w-]{20,}:[^/\s@]*)(?=@)",  # https://SECRET@host
    r"([?&](?:key|sig|[\w-]*(?:token|signature))=)[^&\s'\"]+",  # ?signature=SECRET
]
_NAMED_IN_TEXT = rf"(?<![\w./-])([\w.-]*?(?:{_CREDENTIAL}|token|key))({_ASSIGNED})([^&\s'\"]+)"  # not a path's folder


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
    if _is_secret(name, value):
        return HIDDEN
    text = value
    for secret in sorted(_secrets_in_environment(), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for pattern in _SECRETS_IN_TEXT:
        text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
    for named, sign, given in re.findall(_NAMED_IN_TEXT, text, flags=re.IGNORECASE):
        if _is_secret(named, given):
            text = text.replace(named + sign + given, named + sign + HIDDEN)
    return value if text == value else text  # a StrEnum stays one


def _is_secret(name: str, value: str) -> bool:
    """slack_token names one and pad_token does not, so there the value must look random."""
    if name.lower().endswith(("token", "key")) and len(value) >= 16:
        changes_of_kind = re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=[a-z\d])|\d(?=[a-zA-Z])", value)
        if len(changes_of_kind) >= 6 or re.search(r"\d{9}", value):
            return True
    return bool(re.search(rf"{_CREDENTIAL}$", name, re.IGNORECASE))


def _secrets_in_environment() -> Iterator[str]:
    for name, text in os.environ.items():
        if re.search(rf"{_CREDENTIAL}$", name, re.IGNORECASE) and len(text) >= 8:
            yield text
        elif name.upper().endswith(("TOKEN", "_KEY")) and re.fullmatch(r"[^\s<\[/]\S{11,}", text):
            yield text  # and not <|endoftext|>, or a path


# Weights & Biases


@contextmanager
def wandb_sink(run_dir: Folder, config: Record, get_exit_code: Callable[[], int] = lambda: 0) -> Iterator[Sink]:
    """Yields a sink that sends records to wandb from this process. If wandb fails, the caller goes on without it."""

    def attempt(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            warn(f"wandb failed, and may lack records from here on: {error}", once_for="wandb")

    run = attempt(lambda: open_wandb_run(run_dir, config, sys.argv, init_timeout=30, finish_timeout=15))
    if run is None:
        yield lambda record: None
        return
    exit_code = 1
    try:
        yield lambda record: attempt(lambda: run.log(wandb_row(run_dir, record)))
        exit_code = get_exit_code()
    finally:
        attempt(lambda: run.finish(exit_code))


def open_wandb_run(run_dir: Folder, config: Record, command: list[str], **settings: Any) -> Any:
    """Starts or resumes the folder's one wandb run. It never prompts, and sends no code and nothing of git's."""
    import wandb

    mode = wandb.setup().settings.mode
    if mode == "online" and wandb.run is None and not wandb.login(prompt=False, verify=False):
        raise RuntimeError("no API key; run `wandb login` or set WANDB_API_KEY")
    identity_file = Path(run_dir, "wandb_run.json")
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

    row: Record = {key: float(value) if isinstance(value, Statistic) else value for key, value in record.items()}
    for key, value in row.items():
        if is_histogram(value):
            row[key] = wandb.Histogram(np_histogram=(value["counts"], value["edges"])) if value["counts"] else None
    if isinstance(row.get("sample"), str):
        row["sample"] = read_sample(run_dir, row["sample"], _wandb_media)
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


# Ranks


def global_rank() -> int:
    dist = _distributed()
    return dist.get_rank() if dist else int(os.environ.get("RANK", 0))


def _distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _all_gather(value: Any) -> list[Any]:
    values = [value]
    if dist := _distributed():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return values


def _for_other_ranks(key: str, value: Any) -> Any:
    if isinstance(value, Collect):
        return Collect(len, [])  # a stand-in: the function may not pickle
    if is_histogram(value):
        return value
    try:
        statistic = value if isinstance(value, Statistic) else Mean(value)
        return statistic.with_parts(*map(float, statistic.parts))
    except (TypeError, ValueError, RuntimeError) as error:
        # Returned and not raised: the other ranks would be left waiting, with no word of the cause.
        return ValueError(f"cannot reduce {key!r} of rank {global_rank()} to one number: {error}")


def _reduce_collect(key: str, mine: Collect | None, owner: int) -> Any:
    """A collective: the rank `owner` gets all the items, and all get its result. None if there is none."""
    batches = mine.batches_on_host() if mine else []
    by_rank = [batches]
    if dist := _distributed():
        by_rank = by_rank * dist.get_world_size() if dist.get_rank() == owner else []
        dist.gather_object(batches, by_rank, dst=owner)
    result = None
    if mine and by_rank:
        try:
            computed = mine.fn(*_join_batches(chain(*by_rank)))
            if not is_histogram(computed) and math.isnan(computed):
                raise ValueError("it is NaN")
            result = computed if is_histogram(computed) else float(computed)
        except Exception as error:  # a metric must not end a run
            warn(f"{key} is left out whenever it cannot be computed: {error!r}", once_for=key)
    return _all_gather(result)[owner]


# Values: numbers, tensors and arrays


def _add(old: Any, new: Any) -> Any:
    """Returns what `old` and `new` make together, and changes neither."""
    if isinstance(new, Statistic) and type(old) is type(new):
        return old.with_parts(*map(old.combine, old.parts, new.parts))
    if new is None:
        return old
    if old is None:
        return _wide_copy(new)
    if type(old) is type(new) and (isinstance(new, str) or is_histogram(new)):
        return new
    return old + _wide_copy(new)


def _wide_copy(value: Any) -> Any:
    """Copies a value out of its graph, into a type that is wide enough for long sums, if its device has one."""
    if _is_tensor(value):
        torch = sys.modules["torch"]
        lacks_float64 = value.is_mps or (value.is_xpu and not torch.xpu.get_device_properties(value.device).has_fp64)
        return value.detach().to(dtype=torch.float32 if lacks_float64 else torch.float64, copy=True)
    if _is_numpy(value) and value.dtype.kind in "biuf":
        return value.astype(sys.modules["numpy"].promote_types(value.dtype, "int64"))
    return value


def _copy(value: Any) -> Any:
    return value.detach().clone() if _is_tensor(value) else copy.copy(value)


def _to_host(value: Any) -> Any:
    if _is_tensor(value) and value.is_floating_point() and value.element_size() < 4:  # numpy has no bfloat16
        return value.cpu().float()
    return value.cpu() if _is_tensor(value) else value


def _with_first_axis(value: Any) -> Any:
    if _is_tensor(value):
        return value if value.ndim else value[None]
    if hasattr(value, "__array__"):
        return sys.modules["numpy"].atleast_1d(value)
    return [value] if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable) else list(value)


def _join_batches(batches: Iterable[list[Any]]) -> list[Any]:
    return [_join(pieces) for pieces in zip(*batches, strict=True)]


def _join(pieces: tuple[Any, ...]) -> Any:
    filled = [piece for piece in pieces if len(piece)] or pieces[:1]  # an empty one may have any shape and type
    if any(map(_is_tensor, filled)):
        torch = sys.modules["torch"]
        return torch.cat([torch.as_tensor(piece) for piece in filled])
    return sys.modules["numpy"].concatenate(filled) if any(map(_is_numpy, filled)) else list(chain(*filled))


def _flatten(values: Any) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    is_nested = isinstance(values, Iterable) and not isinstance(values, str)
    return [number for item in values for number in _flatten(item)] if is_nested else [float(values)]


def _map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Copies nested dicts and lists, with `fn` applied to all else in them."""
    if isinstance(value, dict):
        return {key: _map_leaves(fn, item) for key, item in value.items()}
    return [_map_leaves(fn, item) for item in value] if isinstance(value, list) else fn(value)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def _as_tensor(value: Any, like: Any) -> Any:
    return value if _is_tensor(value) else like.new_full((), value)  # filling, unlike copying, takes no wait


def printable(text: str) -> str:
    """Escapes what a terminal would obey, and line breaks."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


_warned: set[str] = set()


def warn(message: str, once_for: str = "") -> None:
    if once_for not in _warned:
        with suppress(OSError):  # the terminal may be gone
            print(f"warning: {printable(message)}", file=sys.stderr, flush=True)
    if once_for:
        _warned.add(once_for)


if __name__ == "__main__":
    if not importlib.util.find_spec("log_relay"):
        raise SystemExit("error: the relay is in the folder log_relay/; copy it beside log_utils.py too")
    runpy.run_module("log_relay", run_name="__main__")
