import copy
import inspect
import itertools
import json
import math
import shutil
import sys
from collections import Counter
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import log_utils
from harness import ROOT, TORCHRUN, Job, read_lines
from log_utils import (
    Collect,
    Max,
    Mean,
    Min,
    Sum,
    accum_log,
    compose,
    derive,
    exclude,
    histogram,
    include,
    is_histogram,
    jsonl_sink,
    make_log_fn,
    maybe_transform,
    reduce_log,
    rename,
    rewind_metrics,
)

numbers = st.integers(-1000, 1000)
records = st.dictionaries(st.sampled_from(["a", "b", "train/a", "train/b/c", "val/a", "a[0]"]), numbers)
wrappers = st.sampled_from([int, float, torch.tensor, lambda n: torch.tensor(n, dtype=torch.float16)])


@given(st.lists(records))
def test_plain_values_add_up_key_by_key(news):
    log = {}
    for new in news:
        assert accum_log(log, new) is log
    assert log == {key: sum(new.get(key, 0) for new in news) for new in news for key in new}


@given(st.lists(st.tuples(numbers, st.integers(0, 1000), wrappers, wrappers), min_size=1), st.integers(0, 5))
def test_statistics_combine_alike_however_they_are_grouped(entries, cut):
    halves = [{}, {}]
    for i, (value, weight, wrap, wrap_weight) in enumerate(entries):
        mean = Mean(wrap(value) if weight else math.nan, wrap_weight(weight))
        accum_log(halves[i < cut], {"mean": mean, **{kind.__name__: kind(wrap(value)) for kind in (Sum, Max, Min)}})
    values, weight = [entry[0] for entry in entries], sum(entry[1] for entry in entries)
    mean = sum(entry[0] * entry[1] for entry in entries) / weight if weight else math.nan
    expected = {"mean": mean, "Sum": sum(values), "Max": max(values), "Min": min(values)}
    assert reduce_log(accum_log(*halves)) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensors_are_detached_and_never_shared(dtype):
    value = torch.ones((), dtype=dtype)
    log = accum_log({}, {"plain": value, "max": Max(value), "graph": torch.ones((), requires_grad=True) * 2})
    value += 10
    accum_log(log, {"plain": value})
    assert value == 11 and not log["graph"].requires_grad
    assert reduce_log(log) == {"plain": 12, "max": 1, "graph": 2}


@pytest.mark.parametrize("kind", [Max, Min])
def test_nan_is_not_hidden(kind):
    for values in itertools.permutations([1.0, math.nan, 2.0]):
        for types in itertools.product([float, torch.tensor], repeat=3):
            log = {}
            for value, as_type in zip(values, types, strict=True):
                accum_log(log, {"x": kind(as_type(value))})
            assert math.isnan(reduce_log(log)["x"])


def test_misuse_names_the_key():
    with pytest.raises(TypeError, match="'x' was logged as both Max and Sum"):
        accum_log({"x": Max(1)}, {"x": Sum(1)})
    with pytest.raises(ValueError, match="cannot reduce 'x'"):
        reduce_log({"x": torch.ones(2)})


@given(records)
def test_transforms(record):
    before = copy.deepcopy(record)
    train = {key: value for key, value in record.items() if key.startswith("train/")}
    others = {key: value for key, value in record.items() if key not in train}
    assert (include("train/*")(record), exclude("train/*")(record)) == (train, others)
    assert list(include("a[0]")(record)) == ["a[0]"] * ("a[0]" in record)
    assert maybe_transform("train/*", str)(record) == others | {key: str(value) for key, value in train.items()}
    swap = rename({"a": "b", "b": "a"})
    assert swap(record).get("a") == record.get("b") and compose(swap, swap)(record) == record
    gap = {"gap": record["a"] - record["b"]} if {"a", "b"} <= set(record) else {}
    assert derive("gap", lambda a, b: a - b, "a", "b")(record) == record | gap
    assert compose(maybe_transform("*", abs), maybe_transform("*", lambda v: -v), lambda r: sum(r.values()))(
        record
    ) == -sum(map(abs, record.values()))
    assert record == before


def test_each_sink_gets_its_own_copy_on_rank_zero_only(monkeypatch):
    seen, record = [], {"a": [1]}
    log_fn = make_log_fn(lambda r: r["a"].clear(), dict.clear, seen.append)
    log_fn(record)
    monkeypatch.setenv("RANK", "1")
    log_fn(record)
    assert seen == [record] == [{"a": [1]}]


def test_the_file_is_strict_json_and_keys_stay_text(tmp_path):
    jsonl_sink(tmp_path)({"step": 1, 'a"\n\u2028é': math.inf, "deep": [torch.tensor(math.nan)]})
    assert read_lines(tmp_path / "metrics.jsonl") == [{"step": 1, 'a"\n\u2028é': None, "deep": [None]}]
    jsonl_sink(tmp_path)({"NaN": "NaN", "path": tmp_path, "view": MappingProxyType({"a": (np.int8(1), -math.inf)})})
    assert read_lines(tmp_path / "metrics.jsonl")[1] == {"NaN": "NaN", "path": str(tmp_path), "view": {"a": [1, None]}}


@given(st.integers(0, 60), st.integers(0, 6))
def test_rewinding_a_log_cut_anywhere_loses_no_byte(tmp_path_factory, length, step):
    folder, lines = tmp_path_factory.mktemp("run"), [f'{{"step": {n}}}\n' for n in range(1, 6)]
    (folder / "metrics.jsonl").write_text(text := "".join(lines)[:length])
    kept = min(step, length // len(lines[0]))
    assert rewind_metrics(folder, step) == ({"step": kept} if kept else {})
    assert (folder / "metrics.jsonl").read_text() == "".join(lines[:kept])
    assert "".join(path.read_text() for path in sorted(folder.iterdir(), reverse=True)).strip() == text.strip()


RELEASED_CALLS = """
accum_log(log, new); reduce_log(log); maybe_transform(glob, fn); include(*globs); exclude(*globs); rename(mapping)
derive(key, fn, *sources); compose(*fns); make_log_fn(*sinks); jsonl_sink(run_dir); histogram(values, bins=64)
is_histogram(value); Statistic(value); Sum(value); Max(value); Min(value); Mean(value, weight=1); Collect(fn, *tensors)
Statistic.combine(self, a, b); Statistic.with_parts(self, *parts); Statistic.map(self, fn); Collect.on_host(self)
Collect.compute(self, ranks); sync_to_disk(path); atomic_write(path); try_lock(path); rewind_metrics(run_dir, step)
Job(exit_code=0); read_job(run_dir); wandb_tracker(run_dir, config); tensorboard_tracker(run_dir, config); main()
load_tracker(name); parse_trackers(names); background_relays(run_dir, trackers, note_job=False, command=None)
"""
RELEASED_VALUES = {
    "METRICS_FILE": "metrics.jsonl",
    "CONFIG_FILE": "config.json",
    "JOB_FILE": "job.json",
    "LOCK_FILE": "train.lock",
    "EXIT_WAIT_SECONDS": 20,
    "WANDB_UPLOAD_SECONDS": 60,
    "FIRST_PORTION": 32,
    "SILENCE_SECONDS": 600,
    "KILLED": 137,
}


def test_every_released_name_keeps_its_arguments():
    starred = {}
    exec("from log_utils import *", starred)
    for call in RELEASED_CALLS.strip().replace("; ", "\n").splitlines():
        name = call.partition("(")[0]
        parameters = inspect.signature(eval(name, starred)).parameters.values()
        assert f"{name}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})" == call
    assert {name: starred[name] for name in RELEASED_VALUES} == RELEASED_VALUES
    assert {"Record", "Transform", "Sink", "Tracker"} <= starred.keys()
    assert issubclass(log_utils.TrackerNotFoundError, ValueError) and not hasattr(log_utils, "wandb_traker")
    assert log_utils.BUILT_IN_TRACKERS["wandb"] is log_utils.wandb_tracker


def test_the_file_works_alone_with_no_packages_and_says_what_else_to_copy(tmp_path):
    shutil.copy(ROOT / "log_utils.py", tmp_path)

    def run(*arguments, code=0):
        return Job([sys.executable, "-S", *arguments], tmp_path, {}).finish(code)

    source = """
import importlib.util, log_utils
from log_utils import *
assert importlib.util.find_spec("torch") is None and not hasattr(log_utils, "anything")
log = accum_log({"a": Mean(1, 3)}, {"a": Mean(5, 1), "b": Collect(max, [2, 7]), "c": histogram([1, 2])})
make_log_fn(jsonl_sink("."), compose(exclude("c"), maybe_transform("a", abs), print))(reduce_log(log))
"""
    assert run("-c", source) == "{'a': 2.0, 'b': 7.0}\n"
    (line,) = run("log_utils.py", "relay", ".", "--to", "wandb", code=1).splitlines()
    assert "log_relay/; copy it" in line
    assert "log_relay/; copy it" in run("-c", "from log_utils import wandb_tracker", code=1)
    run("-c", "import log_utils; assert not hasattr(log_utils, 'read_job')")


@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float64"), ("mps", "float32"), ("xpu", "float32")])
def test_sums_have_64_bits_where_the_device_has_them(monkeypatch, device, dtype):
    class Elsewhere(torch.Tensor):
        is_mps = device == "mps"
        is_xpu = device == "xpu"

    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(has_fp64=False))
    log = {}
    for number in (2048, 1):  # float16 cannot hold the sum
        value = torch.tensor(number).half().as_subclass(Elsewhere)
        accum_log(log, {"plain": value, "sum": Sum(value), "mean": Mean(value, value), "max": Max(value)})
    parts = [log["plain"], *log["sum"].parts, *log["mean"].parts, *log["max"].parts]
    assert {part.dtype for part in parts} == {getattr(torch, dtype)}
    assert reduce_log(log) == {"plain": 2049, "sum": 2049, "mean": (2048**2 + 1) / 2049, "max": 2048}


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, list])
def test_collect_hands_over_copies_in_order_and_leaves_snapshots_alone(wrap):
    calls, log = [], {}

    def remember(whole):
        calls.append(whole)
        return len(whole)

    for n in range(3000):  # deeper than Python may recurse
        if n == 2:
            snapshot = dict(log)
        piece = wrap([n, -n])
        accum_log(log, {"x": Collect(remember, piece)})
        piece[0] = 7
    assert "remember" in repr(log) and not calls
    assert reduce_log(log) == {"x": 6000}
    assert reduce_log(accum_log(snapshot, {"x": Collect(remember, wrap([]))})) == {"x": 4}
    assert [type(whole) for whole in calls] == [type(wrap([]))] * 2
    assert list(map(int, calls[0])) == [m for n in range(3000) for m in (n, -n)]


def test_collect_takes_bf16_graphs_and_lone_values_to_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    scores = torch.tensor([0.125, 0.5, 0.25, 0.75], requires_grad=True).bfloat16()
    log = accum_log({}, {"auroc": Collect(metrics.roc_auc_score, [0, 0, 1], scores[:3])})
    accum_log(log, {"auroc": Collect(metrics.roc_auc_score, 1, scores[3])})
    assert reduce_log(log) == {"auroc": 0.75}


def test_accumulating_never_reads_a_device():
    value, log = torch.ones(3, device="meta"), {}  # reading a meta tensor raises
    for _ in range(2):
        accum_log(log, {"all": Collect(len, value, value[0]), "mean": Mean(value[0], value[1]), "sum": value})


def one_class(values):
    return pytest.importorskip("sklearn.metrics").roc_auc_score(values * 0, values)


@pytest.mark.parametrize("fn", [one_class, lambda v: 1 / 0, lambda v: None, lambda v: "3", lambda v: v, "misfit"])
def test_a_collect_without_a_number_is_left_out_with_one_warning(fn, capsys, recwarn, request):
    key = request.node.name
    log = {"other": 1, key: Collect(len if fn == "misfit" else fn, torch.ones(2))}
    if fn == "misfit":
        accum_log(log, {key: Collect(len, torch.ones(2, 2))})
    assert reduce_log(log) == reduce_log(log) == {"other": 1}
    (warning,) = capsys.readouterr().err.splitlines()
    assert key in warning and not [w for w in recwarn if "class" in str(w.message)]
    make_log_fn()  # as the next run in this process does
    reduce_log(log)
    assert capsys.readouterr().err.splitlines() == [warning]


def test_map_reaches_every_tensor():
    one = torch.ones(())
    log = {}
    for _ in range(2):
        accum_log(
            log, {"mean": Mean(one, 2), "max": Max(one), "all": Collect(lambda a, b: sum(a) + sum(b), one, [one])}
        )
    tripled = {key: value.map(lambda part: 3 * part if torch.is_tensor(part) else part) for key, value in log.items()}
    assert reduce_log(tripled) == {"mean": 3, "max": 3, "all": 12}
    assert reduce_log(log) == {"mean": 1, "max": 1, "all": 4}


@given(st.lists(st.floats() | st.sampled_from([0.0, 1.0, 1 + 2**-52, sys.float_info.max, -sys.float_info.max])))
def test_a_histogram_counts_anything_into_strict_json(values):
    result = histogram(values)
    assert result == histogram(np.array(values)) == histogram(torch.tensor(values, dtype=torch.float64))
    assert json.loads(json.dumps(result, allow_nan=False)) == result and is_histogram(result)
    edges, finite = result["edges"], list(filter(math.isfinite, values))
    assert edges == sorted(set(edges))
    inside = [sum(a <= v < b or v == b == edges[-1] for v in finite) for a, b in itertools.pairwise(edges)]
    assert result["counts"] == inside
    assert (sum(inside), result["not_finite"]) == (len(finite), len(values) - len(finite))


def test_a_histogram_agrees_with_numpy_and_passes_through_a_log(tmp_path):
    values = torch.randn(50, 20, generator=torch.Generator().manual_seed(0), requires_grad=True)
    counts, edges = np.histogram(values.detach().double(), 64)
    log = {}
    for half in values.chunk(2):
        accum_log(log, {"latest": histogram(half), "whole": Collect(histogram, half)})
    torch.save(reduce_log(log), tmp_path / "saved.pt")
    result = torch.load(tmp_path / "saved.pt", weights_only=True)
    assert result["whole"]["counts"] == counts.tolist() and result["whole"]["edges"] == pytest.approx(edges)
    assert result["latest"] == histogram(list(values[25:]))
    assert sum(histogram(values.bfloat16())["counts"]) == 1000


def test_three_ranks_reduce_different_keys_and_collect_unequal_amounts(fork):
    (fork.folder / "ranks.py").write_text("""
import json, torch, torch.distributed as dist
from log_utils import *
dist.init_process_group("gloo")
rank, log, calls = dist.get_rank(), {}, []
logs = [
    {"plain": 1, "mean": Mean(1, 1), "sum": Sum(1), "max": Max(5), "min": Min(5), "zero": 4},
    {"min": Min(2), "max": Max(2), "sum": Sum(torch.tensor(2)), "mean": Mean(5, 3), "plain": torch.tensor(2.0)},
    {f"many/{n}": n for n in range(500)},
]
results = {"numbers": reduce_log(logs[rank])}
try:
    make_log_fn(reduce_log)({})
except RuntimeError as error:
    results["in a sink"] = "would hang" in str(error)
try:
    reduce_log({"words": "text"} if rank == 2 else {})
except ValueError as error:
    results["text"] = "'words'" in str(error) and "rank 2" in str(error)

if rank:
    for piece in torch.arange(1000.0 * rank**3).split(300):
        accum_log(log, {"dot": Collect(lambda a, b: calls.append(1) or a.double() @ b.double(), piece, piece % 7)})
    log |= {"misfit": Collect(len, torch.ones(1, rank)), "histogram": histogram([rank])}
log["count"] = Collect(len, torch.ones(rank, 2) if rank else [])
results["collected"] = [reduce_log(log), reduce_log({"misfit": Collect(lambda v: 1 / 0, [1])}), len(calls)]
with open(f"rank{rank}.json", "w") as file:
    json.dump(results, file)
dist.destroy_process_group()
""")
    output = fork.spawn(*TORCHRUN, "--standalone", "--nproc-per-node=3", "ranks.py").finish()
    numbers = {"plain": 1.5, "mean": 4, "sum": 3, "max": 5, "min": 2, "zero": 4} | {f"many/{n}": n for n in range(500)}
    dot = sum(n * (n % 7) for count in (1000, 8000) for n in range(count))
    collected = {"count": 3, "dot": dot, "histogram": histogram([1])}
    for rank in range(3):
        results = json.loads((fork.folder / f"rank{rank}.json").read_text())
        assert results.pop("in a sink", False) == (rank == 0)
        assert results == {"numbers": numbers, "text": True, "collected": [collected, {}, rank == 1]}
    assert output.count("warning: misfit") == 1


@pytest.mark.parametrize("value", [np.True_, np.uint8(200), np.int8(-100), np.float16(60000), np.uint64(2**63)])
def test_numpy_values_do_not_wrap_around(value):
    log = {}
    for _ in range(2):
        accum_log(log, {"plain": value, "sum": Sum(value), "array": np.array([value]), "mean": Mean(3, value)})
    twice = 2 * value.item()
    assert log.pop("array").tolist() == [twice] and log["mean"].weight == twice
    assert reduce_log(log) == {"plain": twice, "sum": twice, "mean": 3}


def test_none_text_lists_and_dicts_accumulate_as_one_expects():
    first = {"none": None, "late": None, "early": Max(1), "text": "a", "list": [1], "deep": {"n": 1}}
    second = {"none": None, "late": 2, "early": None, "text": "b", "list": [2], "deep": {"n": 2, "m": 5}}
    log = accum_log({}, first | {"seen": Counter("aab")})
    snapshot = dict(log)
    accum_log(log, second | {"seen": Counter("bbc")})
    assert (log["text"], log["list"], log["deep"]) == ("b", [1, 2], {"n": 3, "m": 5})
    assert log["seen"].most_common() == [("b", 3), ("a", 2), ("c", 1)]
    assert snapshot == first | {"seen": Counter("aab")} and first["deep"] == {"n": 1}
    assert reduce_log(include("none", "late", "early")(log)) == {"late": 2, "early": 1}


@pytest.mark.parametrize(
    "pair",
    [
        (1, "a"),
        (1, [1]),
        (1, {"a": 1}),
        (1, histogram([1])),
        ({"a": 1}, histogram([1])),
        ({"a": 1}, {"a": "b"}),
        (torch.ones(2), torch.ones(3)),
        (Collect(len, [1]), Collect(len, [1], [1])),
    ],
)
def test_what_does_not_add_up_names_its_key(pair):
    for old, new in (pair, pair[::-1]):
        with pytest.raises((TypeError, ValueError), match="'culprit"):
            accum_log({"culprit": old}, {"culprit": new})


def test_the_file_sink_follows_its_path_makes_the_folder_and_writes_statistics_as_numbers(tmp_path):
    class Moving:
        def __fspath__(self):
            return str(tmp_path / name / "run")

    sink = jsonl_sink(Moving())
    for name in "ab":
        sink({name: Mean(2, 3), "deep": [Mean(1, 0)], "all": Collect(max, [4]), "bad": Collect(max, [])})
    for name in "ab":
        assert read_lines(tmp_path / name / "run/metrics.jsonl") == [{name: 2, "deep": [None], "all": 4, "bad": None}]
    assert f"{Mean(2):.3f} {Mean(2)}" == "2.000 Mean(2.0)"


def test_a_sink_in_the_middle_is_named_unless_the_next_stage_takes_none(tmp_path):
    for after in (include("a"), derive("b", abs, "a"), jsonl_sink(tmp_path)):
        with pytest.raises(TypeError, match=r"stage 2 of compose returned NoneType.*only the last may be a sink"):
            compose(include("a"), print, after)({"a": 1})
    assert compose(print, lambda record: record or "dropped")({"a": 1}) == "dropped"


def test_transforms_survive_values_that_are_not_finite():
    record = {"none": None, "large": 800, "zero": 0, "histogram": histogram([1])}
    assert maybe_transform("*", math.exp)(record) == record | {"large": math.inf, "zero": 1}
    assert maybe_transform("none", lambda v: 0 if v is None else v)(record)["none"] == 0
    assert derive("new", math.exp, "large")(record)["new"] == math.inf
    for fn in (math.log, lambda v: 1 / v, lambda v: round(v * math.inf)):
        assert math.isnan(derive("new", fn, "zero")(record)["new"])
    with pytest.raises(ValueError, match="could not convert"):  # a mistake is still seen
        maybe_transform("*", float)({"text": "a"})
