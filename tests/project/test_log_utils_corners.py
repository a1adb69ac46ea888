"""The corners of log_utils.py. tests/test_log_utils.py has its everyday use."""

import copy
import itertools
import json
import math
import shutil
import sys
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import ROOT, TORCHRUN, Job, read_lines
from log_utils import (
    HIDDEN,
    Collect,
    Max,
    Mean,
    Min,
    Sum,
    accum_log,
    compose,
    derive,
    exclude,
    hide_secrets,
    histogram,
    include,
    is_histogram,
    jsonl_sink,
    maybe_transform,
    parse_record,
    reduce_log,
    rename,
    rewind_log,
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


def test_what_is_not_one_number_names_its_key():
    for value in (torch.ones(2), Max(torch.ones(2)), "text", {"a": 1}):
        with pytest.raises(ValueError, match="cannot reduce 'x'"):
            reduce_log({"x": value})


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
    assert rewind_log(folder, step) == ({"step": kept} if kept else {})
    assert (folder / "metrics.jsonl").read_text() == "".join(lines[:kept])
    assert "".join(path.read_text() for path in sorted(folder.iterdir(), reverse=True)).strip() == text.strip()


@pytest.mark.parametrize("depth", [33, 500, 5000])
def test_a_line_that_is_nested_too_deep_is_damaged(tmp_path, depth):
    def line(depth):
        return b'{"step": 2, "x": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}\n"

    assert parse_record(line(32))["step"] == 2 and parse_record(line(depth)) == {}
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n' + line(depth))
    assert rewind_log(tmp_path, 5) == {"step": 1}
    assert (tmp_path / "metrics.abandoned.jsonl").read_bytes() == line(depth)


def test_the_file_works_alone_with_no_packages_and_says_what_else_to_copy(tmp_path):
    shutil.copy(ROOT / "log_utils.py", tmp_path)

    def run(*arguments, code=0):
        return Job([sys.executable, "-S", *arguments], tmp_path, {}).finish(code)

    source = """
import importlib.util
from log_utils import *
assert importlib.util.find_spec("torch") is None
log = accum_log({"a": Mean(1, 3)}, {"a": Mean(5, 1), "b": Collect(max, [2, 7]), "c": histogram([1, 2])})
make_log_fn(jsonl_sink("."), compose(exclude("c"), maybe_transform("a", abs), print))(reduce_log(log))
"""
    assert run("-c", source) == "{'a': 2.0, 'b': 7.0}\n"
    (line,) = run("log_utils.py", "relay", ".", "--to", "wandb", code=1).splitlines()
    assert "log_relay/; copy it" in line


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


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize("fn", [one_class, lambda v: 1 / 0, lambda v: None, lambda v: "3", lambda v: v, "misfit"])
def test_a_collect_without_a_number_is_left_out_with_one_warning(fn, capsys, request):
    key = f"{request.node.name}{id(fn)}"
    log = {"other": 1, key: Collect(len if fn == "misfit" else fn, torch.ones(2))}
    if fn == "misfit":
        accum_log(log, {key: Collect(len, torch.ones(2, 2))})
    assert reduce_log(log) == reduce_log(log) == {"other": 1}
    (warning,) = capsys.readouterr().err.splitlines()
    assert key in warning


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
    reduce_log({"words": "text"} if rank == 2 else {})
except ValueError as error:
    results["text"] = "'words'" in str(error) and "rank 2" in str(error)

if rank:
    for piece in torch.arange(1000.0 * rank**3).split(300):
        accum_log(log, {"dot": Collect(lambda a, b: calls.append(1) or a.double() @ b.double(), piece, piece % 7)})
    log |= {"misfit": Collect(len, torch.ones(1, rank)), "histogram": histogram([rank])}
log["count"] = Collect(len, torch.ones(rank, 2) if rank else [])
results["collected"] = [reduce_log(log), reduce_log({"fails": Collect(lambda v: 1 / 0, [1])}), len(calls)]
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
        assert results == {"numbers": numbers, "text": True, "collected": [collected, {}, rank == 1]}
    assert output.count("warning: misfit") == output.count("warning: fails") == 1


@pytest.mark.parametrize("value", [np.True_, np.uint8(200), np.int8(-100), np.float16(60000), np.uint64(2**63)])
def test_numpy_values_do_not_wrap_around(value):
    log = {}
    for _ in range(2):
        accum_log(log, {"plain": value, "sum": Sum(value), "array": np.array([value]), "mean": Mean(3, value)})
    twice = 2 * value.item()
    assert log.pop("array").tolist() == [twice] and log["mean"].weight == twice
    assert reduce_log(log) == {"plain": twice, "sum": twice, "mean": 3}


def test_none_text_and_lists_accumulate_as_one_expects():
    first = {"none": None, "late": None, "early": Max(1), "text": "a", "list": [1]}
    log = accum_log({}, first)
    snapshot = dict(log)
    accum_log(log, {"none": None, "late": 2, "early": None, "text": "b", "list": [2]})
    assert (log["text"], log["list"], snapshot) == ("b", [1, 2], first)
    assert reduce_log(include("none", "late", "early")(log)) == {"late": 2, "early": 1}


@pytest.mark.parametrize(
    "pair",
    [
        (1, "a"),
        (1, [1]),
        (1, {"a": 1}),
        (1, histogram([1])),
        ({"a": 1}, {"a": 1}),
        (Max(1), Sum(1)),
        (torch.ones(()), Mean(1)),
        (torch.ones(2), torch.ones(3)),
    ],
)
def test_what_does_not_add_up_names_its_key(pair):
    for old, new in (pair, pair[::-1]):
        with pytest.raises((TypeError, RuntimeError), match="'culprit"):
            accum_log({"culprit": old}, {"culprit": new})


def test_the_file_sink_makes_the_folder_and_writes_statistics_as_numbers(tmp_path):
    jsonl_sink(tmp_path / "new/run")({"mean": Mean(2, 3), "deep": [Mean(1, 0)], "all": Collect(max, [4])})
    assert read_lines(tmp_path / "new/run/metrics.jsonl") == [{"mean": 2, "deep": [None], "all": 4}]


def test_transforms_survive_values_that_are_not_finite():
    record = {"none": None, "large": 800, "zero": 0, "histogram": histogram([1])}
    assert maybe_transform("*", math.exp)(record) == record | {"large": math.inf, "zero": 1}
    assert derive("new", math.exp, "large")(record)["new"] == math.inf
    for fn in (math.log, lambda v: 1 / v, lambda v: round(v * math.inf)):
        assert math.isnan(derive("new", fn, "zero")(record)["new"])
    with pytest.raises(ValueError, match="could not convert"):  # a mistake is still seen
        maybe_transform("*", float)({"text": "a"})


@pytest.mark.parametrize(
    ("given", "hidden"),
    [
        ("postgres://me:p@ss@host/db", "postgres://me:*@host/db"),
        ("https://me:word@host:8080/x?a=1", "https://me:*@host:8080/x?a=1"),
        ("git+https://ghp_abc@host/repo", "git+https://*@host/repo"),
        ("https://host/x?X-Amz-Signature=abc&part=1", "https://host/x?X-Amz-Signature=*&part=1"),
        ("host=db password=abc port=1", "host=db password=* port=1"),
        ("{'api_key': 'abc', 'pad_token': 'abc'}", "{'api_key': '*', 'pad_token': 'abc'}"),
        ("slack_token=xoxb-made0up0123456789 pad_token=abc", "slack_token=* pad_token=abc"),
        ({"token": ["Bearer abcd1234efgh5678ijkl90mn", "q/Zx-9aB_c+3Dk/e7Fg-h"]}, {"token": ["*", "*"]}),
        ({"openai_key": "sk-made0up0123456789"}, {"openai_key": "*"}),
        (["train.py", "--hf-token", "abc", "--lr", "1"], ["train.py", "--hf-token", "*", "--lr", "1"]),
        (["--data.password=abc", "--pad-token=abc"], ["--data.password=*", "--pad-token=abc"]),
        (
            {"token": "made0up0123456789", "headers": ("Bearer made-up-0123456789",)},
            {"token": "*", "headers": ["Bearer *"]},
        ),
    ],
)
def test_a_secret_is_hidden_wherever_it_stands(monkeypatch, given, hidden):
    monkeypatch.setenv("SERVICE_KEY", "made-up-0123456789")
    assert json.dumps(hide_secrets(given)) == json.dumps(hidden).replace("*", HIDDEN)


def test_what_only_looks_like_a_secret_stays(monkeypatch):
    monkeypatch.setenv("EOS_TOKEN", "<|endoftext|>")
    monkeypatch.setenv("SORT_KEY", "accuracy")
    config = {
        "pad_token": "<|endoftext|>",
        "eos-token": "</s>",
        "tokenizer": "gpt2",
        "prompt_key": "accuracy",
        "hf_token": "",
        "token": "mean",
        "label_key": ["fine_grained_label_2", "resnet50layer4", "observation.images.camera0wrist", "run_20240115_a"],
        "paths": ["corpus/token=bpe/part0", "corpus/secret=no/part0"],
        "use_auth_token": True,
        "places": ["https://host:8080/a@b", "git@host:me/repo", "hf://datasets/me/set@main"],
        "command": ["--pad-token", "[PAD]", "--mask_token=[MASK]"],
    }
    assert hide_secrets(config) == config
    assert (hide_secrets("abc", "pad_token"), hide_secrets("abc", "hf_token")) == ("abc", HIDDEN)
