"""Programs that were written against the first release keep working. tests/format_1 holds what they knew."""

import functools
import inspect
import json
import shutil

import pytest

from harness import TESTS, assert_same_state, without_timings


def test_every_released_name_takes_its_released_arguments(train):
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    for name, arguments in json.loads((TESTS / "format_1/names.json").read_text()).items():
        found = functools.reduce(getattr, name.split("."), train)
        if arguments is not None:
            today = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
            assert [marks.get(p.kind, "") + p.name for p in today[: len(arguments)]] == arguments, name
            assert all(p.default is not p.empty for p in today[len(arguments) :]), name
    assert {"Objective", "TrainConfig"} < set(train.__all__)


def use_the_released_main(fork):
    (fork.folder / "train.py").rename(fork.folder / "today.py")
    source = (TESTS / "format_1/main.py").read_text()
    source = source.replace("import train\n", "import today as train\n").replace("from train ", "from today ")
    (fork.folder / "train.py").write_text(source)


@pytest.mark.parametrize("processes", [0, 2])
def test_the_released_main_trains_to_the_same_weights(fork, unbroken, processes):
    use_the_released_main(fork)
    fork.train("--workers 1", processes)
    today = unbroken("", processes)
    assert_same_state(fork.checkpoint(), today.checkpoint(), 1e-5)
    for record, expected in zip(without_timings(fork.records()), without_timings(today.records()), strict=True):
        assert record == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_released_main_resumes_a_released_run(fork):
    use_the_released_main(fork)
    shutil.copytree(TESTS / "format_1/run", fork.run_dir)
    fork.train(base="--out-dir run --device=cpu")
    expected = json.loads((TESTS / "format_1/last_record.json").read_text())
    assert {key: fork.records()[-1][key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_a_fork_may_delete_what_it_does_not_use(zoo):
    shutil.rmtree(zoo.folder / "plumbing/streams", ignore_errors=True)
    for name in ("compat", "graphs", "graph_checks"):
        (zoo.folder / f"plumbing/{name}.py").unlink(missing_ok=True)
    lines = (zoo.folder / "train.py").read_text().splitlines(True)
    (zoo.folder / "train.py").write_text("".join(line for line in lines if "graphed" not in line))
    assert "finished at step 8" in zoo.train()
