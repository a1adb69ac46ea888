"""Programs and runs of earlier releases keep working. format_1/ holds the first release's, and released/ c259f36's."""

import functools
import importlib
import inspect
import json
import shutil

import pytest

from harness import ROOT, SCRIPTS, TESTS, assert_same_state, recipes, without_timings
from released import programs

NAMES = json.loads((TESTS / "released/names.json").read_text())
RESULTS = json.loads((TESTS / "released/results.json").read_text())


def assert_released_results(fork, name, processes):
    found, expected = programs.results(fork), RESULTS[f"{name}-{processes}"]
    assert (found["saved"], found["keys"]) == (expected["saved"], expected["keys"])
    tolerance = programs.PROGRAMS[name].tolerance
    for part in ("weights", "records"):
        assert found[part] == pytest.approx(expected[part], abs=tolerance, rel=tolerance)
    return found


def run_or_slow(name, processes):
    marks = pytest.mark.slow if not processes and name not in ("plain", "fp16") else ()
    return pytest.param(name, processes, marks=marks)


@pytest.mark.parametrize(("name", "processes"), [run_or_slow(*run) for run in programs.RUNS])
def test_the_released_script_with_its_recipes_and_patches_gives_the_released_results(fork, name, processes):
    programs.make_released(fork, name)
    output = fork.train("", processes)
    assert assert_released_results(fork, name, processes)["best"] == RESULTS[f"{name}-{processes}"]["best"]
    assert "warning:" not in output


def test_no_released_recipe_or_patch_is_left_out():
    chosen = programs.PROGRAMS.values()
    assert {title for program in chosen for title in program.recipes} == set(recipes(programs.RELEASE / "recipes.md"))
    assert {program.patch for program in chosen} == {"", *(path.stem for path in programs.RELEASE.glob("*.patch"))}


@pytest.mark.parametrize("script", ["today's", "released"])
@pytest.mark.parametrize(("name", "processes"), programs.STORED)
def test_a_released_run_resumes_to_the_released_results(fork, name, processes, script):
    programs.make_released(fork, name)
    if script == "today's":
        shutil.copy(SCRIPTS / "train.py", fork.folder)
    if script == "today's" and name == "gan":
        if not (ROOT / "examples/gan").exists():
            pytest.skip("this fork has no examples")
        fork.patch(ROOT / "examples/gan/train.patch")
    shutil.copytree(TESTS / f"released/stored/{name}-{processes}", fork.run_dir)
    output = fork.train("", processes, base="--out-dir run --device cpu")
    assert "resuming from run/checkpoints/step_00000004.pt" in output and "warning:" not in output
    assert_released_results(fork, name, processes)


@pytest.mark.parametrize(("path", "released"), NAMES.items(), ids=list(NAMES))
def test_a_released_name_keeps_its_path_and_arguments(train, path, released):
    module, name = path.split(":")
    found = functools.reduce(getattr, name.split("."), train if module == "train" else importlib.import_module(module))
    if released is not None:
        today = programs.arguments(found)
        assert len(today) >= len(released)
        assert all(now in (then, f"{then}=") for now, then in zip(today, released, strict=False)), today
        assert all(new.endswith("=") or new.startswith("*") for new in today[len(released) :]), today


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


def test_the_released_main_resumes_a_released_run(fork):
    use_the_released_main(fork)
    shutil.copytree(TESTS / "format_1/run", fork.run_dir)
    fork.train(base="--out-dir run --device=cpu")
    expected = json.loads((TESTS / "format_1/last_record.json").read_text())
    assert {key: fork.records()[-1][key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_a_fork_may_delete_what_it_does_not_use(zoo):
    for name in ("data/streams", "step/graphs", "images", "compat"):
        shutil.rmtree(zoo.folder / "plumbing" / name, ignore_errors=True)
    lines = (zoo.folder / "train.py").read_text().splitlines(True)
    kept = [line for line in lines if "graphed" not in line and "released_names" not in line]
    (zoo.folder / "train.py").write_text("".join(kept))
    assert "finished at step 8" in zoo.train()
