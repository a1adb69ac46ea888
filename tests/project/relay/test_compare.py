"""python -m log_relay.compare, on logs that are written here and on the stored runs."""

import json
import math
import re
import sys
import tracemalloc
from xml.etree import ElementTree

import pytest
from PIL import Image

from harness import TESTS, read_lines
from log_relay.plots import draw
from log_relay.runs import read_run

STORED = TESTS / "stored"


def write_run(fork, name, metrics, **flags):
    """`metrics` has a list of values for each key, from step 1 on."""
    folder = fork.folder / name
    folder.mkdir()
    rows = zip(*metrics.values(), strict=True)
    records = [{"step": step, **dict(zip(metrics, row, strict=True))} for step, row in enumerate(rows, start=1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = {"train": {"out_dir": name, "seed": 0}, "model": flags, "git_commit": name}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def compare(fork, *words, code=0, python=()):
    output = fork.spawn(sys.executable, *python, "-m", "log_relay.compare", *words, literal=True).finish(code)
    assert "Traceback" not in output
    return output


def table_in(output):
    return [re.split(r"  +", line) for line in output.splitlines() if not line.startswith("warning: ")]


def texts_in(fork, *words):
    """What the picture says."""
    (fork.folder / "matplotlibrc").write_text("svg.fonttype: none")
    compare(fork, *words, "--plot", "out.svg")
    return ["".join(each.itertext()) for each in ElementTree.parse(fork.folder / "out.svg").iterfind(".//{*}text")]


def test_the_best_comes_first_with_only_the_flags_that_differ(fork):
    write_run(fork, "new", {"train/loss": [0.1]}, batch_size=4, gain=1)
    write_run(fork, "broken", {"val/loss": [None]}, batch_size=4, gain=1)
    write_run(fork, "steady", {"val/loss": [3, 2, 1.5]}, batch_size=8, gain=1.0, of_a_later_release=True)
    write_run(fork, "diverged", {"val/loss": [2, 1.25, 90, None]}, batch_size=16, gain=1)
    assert table_in(compare(fork, "new", "broken", "steady", "diverged", "new/")) == [
        ["run", "--batch-size", "step", "lowest val/loss", "last val/loss"],
        ["diverged", "16", "4", "1.25", "nan"],
        ["steady", "8", "3", "1.5", "1.5"],
        ["new", "4", "1", "-", "-"],
        ["broken", "4", "1", "nan", "nan"],
    ]


def test_the_first_key_ranks_and_the_heading_says_which_way(fork):
    write_run(fork, "a", {"val/accuracy": [0.5, 0.7], "val/größe": [1, 2], "val/note": ["x", "y"]})
    write_run(fork, "b", {"val/accuracy": [0.9, 0.6], "val/größe": [3, 4], "val/note": ["x", "y"]})
    assert table_in(compare(fork, "a", "b", "--key", "val/*")) == [
        ["run", "step", "highest val/accuracy", "last val/accuracy", "lowest val/größe", "last val/größe"],
        ["b", "2", "0.9", "0.6", "3", "4"],
        ["a", "2", "0.7", "0.7", "1", "2"],
    ]
    two_keys = ["--key", "*größe", "--key", "val/[abcdefg]ccuracy"]
    assert table_in(compare(fork, "a", "b", *two_keys))[1] == ["a", "2", "1", "2", "0.7", "0.7"]
    assert table_in(compare(fork, "a", "b", "--key", "*größe", "--highest", "*e"))[1] == ["b", "2", "4", "4"]
    assert "no run has a number for val/loss; --key picks another, such as: val/accuracy" in compare(fork, "a")


def test_the_runs_of_every_release_are_read_with_the_standard_library_alone(fork):
    (fork.folder / "plumbing").rename(fork.folder / "gone")
    folders = [path.parent for path in STORED.glob("*/*/metrics.jsonl")]
    expected = {}
    for folder in folders:
        records = read_lines(folder / "metrics.jsonl")
        losses = [record["val/loss"] for record in records if "val/loss" in record]
        expected[str(folder)] = pytest.approx([records[-1]["step"], min(losses), losses[-1]], rel=1e-4)
    _, *rows = table_in(compare(fork, *folders, python=["-S"]))  # -S: no installed package can be imported
    assert {row[0]: list(map(float, row[-3:])) for row in rows} == expected
    assert str(STORED / "7640707/minimal") in expected
    assert "pip install matplotlib" in compare(fork, *folders, "--plot", "out.png", code=1, python=["-S"])


def test_what_is_no_run_is_named_and_a_log_that_is_being_written_is_read(fork):
    (fork.folder / "empty").mkdir()
    write_run(fork, "starting", {})
    going = write_run(fork, "going", {"val/loss": [2, 1]})
    (going / "config.json").write_text("[]")
    with (going / "metrics.jsonl").open("ab") as log:
        log.write(b'\0\xff"val/loss"\n{"step": 3, "lr": 1}\n{"step": 4, "val/loss": 0')
    others = ["empty", "starting", "missing", "train.py"]
    output = compare(fork, *others, "going")
    assert re.findall(r"passed over (\S+):", output) == others
    assert table_in(output)[1:] == [["going", "3", "1", "1"]]
    assert "error: no run to compare" in compare(fork, *others, code=1)
    assert "error: cannot write missing/out.png" in compare(fork, "going", "--plot", "missing/out.png", code=1)
    assert "must end in .png" in compare(fork, "going", "--plot", "going/metrics.jsonl", code=1)


def test_names_and_keys_stay_text_and_secrets_stay_hidden(fork):
    metrics = {"val/$\\oops{$\x1b[2J": [1, 2]}
    write_run(fork, "_a\x1b[31m\n", metrics, note="$\\oops{$", data="https://me:hunter2@host/a")
    write_run(fork, "_b", metrics, note="$\\oops{$", data="https://me:hunter2@host/a")
    write_run(fork, "c", metrics, note="\x1b]0;title\a", data="b")
    words = ["_a\x1b[31m\n", "_b", "c", "gone\x1b[2J", "--key", "val/*"]
    output = compare(fork, *words)
    assert all(line.isprintable() for line in output.split("\n")) and "hunter2" not in output
    assert [row[0] for row in table_in(output)] == ["run", "_a\\x1b[31m\\n", "_b", "c"]
    assert {
        "val/$\\oops{$\\x1b[2J",
        "_b --note $\\oops{$ --data https://me:<hidden>@host/a",  # its flags alone do not tell it apart
        "--note \\x1b]0;title\\x07 --data b",
    } <= set(texts_in(fork, *words))


def test_the_picture_has_a_panel_for_each_metric_and_a_label_for_each_run(fork):
    names = [f"run{n}" for n in range(20)]
    for n, name in enumerate(names):
        losses = [2, 1e30, None] if n == 7 else [2, 1.5, 1 + n / 100]
        accuracies = [0.01, 0.01, 0.9 if n == 0 else 0.02]  # one that is far better than the rest has not diverged
        write_run(fork, name, {"val/loss": losses, "val/accuracy": accuracies, "perf/seconds": [1, 1, 1]}, width=n)
    texts = texts_in(fork, *names)
    assert [text for text in texts if "/" in text] == ["val/loss (1 off scale)", "val/accuracy"]
    assert [text for text in texts if "--" in text] == [f"--width {n}" for n in [*range(7), *range(8, 20), 7]]
    compare(fork, *names[:2], "--plot", "out.png")
    with Image.open(fork.folder / "out.png") as picture:
        assert picture.format == "PNG"


def test_a_run_that_diverged_after_being_the_best_does_not_flatten_the_other(fork):
    losses = {"diverged": [3, 0.5, 1e9, 1e308, math.inf], "calm": [4, 3, 2, 1, 1]}
    curves = {name: read_run(write_run(fork, name, {"x": each}), ["x"]).curves["x"] for name, each in losses.items()}
    (axes,) = draw({"x": curves}, list(curves), fork.folder / "out.png", may_diverge=["x"]).axes
    assert axes.get_ylim() == pytest.approx((0.5, 4), abs=0.3)
    assert [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "x"] == [[[3, 1e9]]]


def test_a_long_log_gives_exact_numbers_and_few_points_in_little_memory(fork):
    values = [2.0 * step for step in range(1, 100_001)]
    values[54_320] = -1
    folder = write_run(fork, "long", {"loss": values})
    tracemalloc.start()
    curve = read_run(folder, ["loss"]).curves["loss"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3e6  # the points alone would take 11 MB
    assert (curve.lowest, curve.highest, curve.last) == (-1, 200_000, 200_000)
    stretches = [range(start, min(start + 128, 100_000)) for start in range(0, 100_000, 128)]
    means = [(sum(each) / len(each) + 1, sum(values[n] for n in each) / len(each)) for each in stretches]
    assert curve.points() == means
