"""log_utils.py, against answers worked out by hand."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import log_utils
from log_utils import HIDDEN, Collect, Max, Mean, Min, Sum, accum_log, compose, hide_secrets, reduce_log


def test_each_statistic_combines_in_its_own_way():
    log = {}
    for value, weight in [(1.0, 3), (torch.tensor(5.0), torch.tensor(1))]:
        accum_log(log, {"plain": value, "mean": Mean(value, weight), "sum": Sum(value)})
        accum_log(log, {"max": Max(value), "min": Min(value), "all": Collect(len, [value] * int(weight))})
    assert reduce_log(log) == {"plain": 6, "mean": 2, "sum": 6, "max": 5, "min": 1, "all": 4}


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_nan_is_seen_unless_it_weighs_nothing(wrap):
    log = {}
    for value, weight in [(2.0, 1.0), (math.nan, 0.0), (4.0, 1.0)]:
        accum_log(log, {"mean": Mean(wrap(value), wrap(weight)), "max": Max(wrap(value)), "min": Min(wrap(value))})
    assert reduce_log(log) == pytest.approx({"mean": 3, "max": math.nan, "min": math.nan}, nan_ok=True)


def test_tensors_are_copied_out_of_their_graph_and_add_up_in_64_bits():
    value = torch.tensor(2048.0, dtype=torch.float16, requires_grad=True)
    log = accum_log({}, {"x": value})
    value.data.fill_(1)
    accum_log(log, {"x": value})
    assert log["x"].item() == 2049 and not log["x"].requires_grad


def test_a_histogram_counts_into_even_bins():
    counted = log_utils.histogram(torch.tensor([0, 1, 1, 4, math.inf]), bins=2)
    assert counted == {"type": "histogram", "edges": [0, 2, 4], "counts": [3, 1], "not_finite": 1}


def test_transforms_compose_and_leave_the_record_alone():
    record = {"step": 1, "train/loss": 0.0, "val/loss": 800.0, "val/none": None, "perf/speed": 9}
    transform = compose(
        log_utils.exclude("perf/*"),
        log_utils.derive("gap", lambda val, train: val - train, "val/loss", "train/loss"),
        log_utils.derive("absent", abs, "val/none"),
        log_utils.maybe_transform("*/*", math.exp),
        log_utils.rename({"gap": "val/gap"}),
    )
    assert transform(record) == {"step": 1, "train/loss": 1, "val/loss": math.inf, "val/none": None, "val/gap": 800}
    assert log_utils.include("step", "*/loss")(record) == {"step": 1, "train/loss": 0, "val/loss": 800}


def test_each_sink_gets_its_own_copy_on_rank_zero_only(monkeypatch):
    seen, record = [], {"a": [1]}
    log_fn = log_utils.make_log_fn(lambda copy: copy["a"].clear(), dict.clear, seen.append)
    log_fn(record)
    monkeypatch.setenv("RANK", "1")
    log_fn(record)
    assert seen == [record] == [{"a": [1]}]


def test_the_log_is_strict_json_and_rewinds_without_losing_a_line(tmp_path):
    sink = log_utils.jsonl_sink(tmp_path)
    sink({"step": 1, "loss": torch.tensor(math.nan), "mean": Mean(2, 3)})
    sink({"step": 2})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert log_utils.rewind_log(tmp_path, 1) == {"step": 1, "loss": None, "mean": 2}
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "loss": null, "mean": 2.0}\n'
    assert (tmp_path / "metrics.abandoned.jsonl").read_text() == '{"step": 2}\n{"step": 3, "lo\n'


def test_a_sink_may_not_reduce():
    with pytest.raises(RuntimeError, match="only rank 0 runs a sink"):
        log_utils.make_log_fn(compose(reduce_log, print))({"step": 1})
    assert reduce_log({"step": 1}) == {"step": 1}


def test_secrets_are_hidden_and_settings_are_not(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-0123456789")
    secret = {"hf_token": "abc", "note": "use made-up-0123456789", "url": "https://me:word@example.invalid/x"}
    hidden = {"hf_token": HIDDEN, "note": f"use {HIDDEN}", "url": f"https://me:{HIDDEN}@example.invalid/x"}
    harmless = {"pad_token": "<pad>", "max_tokens": 5, "text_key": "text"}
    assert hide_secrets({"data": secret | harmless}) == {"data": hidden | harmless}


ON_EACH_RANK = """
import json, sys, torch.distributed as dist
from log_utils import Collect, Max, Mean, reduce_log

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
logs = [
    {"plain": 1, "mean": Mean(1, 3), "max": Max(7), "all": Collect(sum, [1, 2])},
    {"plain": 2, "mean": Mean(5, 1), "max": Max(2), "all": Collect(sum, [10]), "only_here": 4},
]
print(json.dumps(reduce_log(logs[rank])))
dist.destroy_process_group()
"""


def test_every_rank_gets_the_result_of_all(tmp_path):
    env = os.environ | {"PYTHONPATH": str(Path(log_utils.__file__).parent)}
    commands = [[sys.executable, "-c", ON_EACH_RANK, rank, (tmp_path / "store").as_uri()] for rank in "01"]
    ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
    try:
        results = [json.loads(rank.communicate(timeout=240)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert results == [{"plain": 1.5, "mean": 2, "max": 7, "all": 13, "only_here": 4}] * 2
