"""plumbing/ never imports the loop, its rooms import only downwards, and the parts that stand apart can be deleted."""

import ast
import graphlib
import shutil

import pytest

from harness import ROOT, Fork, assert_same_run, assert_same_state

FOUR_FILES = ["data.py", "log_utils.py", "model.py", "train.py"]
SHIPPED = "--out-dir run --device cpu --steps 4 --batch-size 128 --micro-batch-size 32 --save-every 2 --eval-every 2"
SHIPPED += " --width 8 --depth 1 --sample-steps 1 --image-size 4"
APART = ["log_relay", "plumbing/images", "plumbing/verify"]
FLOORS = {"job": 1, "data": 2, "settings": 2, "models": 3, "storage": 4}


@pytest.mark.parametrize("processes", [0, 2])
def test_the_template_trains_validates_samples_saves_and_resumes_without_the_parts_apart(tmp_path, processes):
    fork = Fork(tmp_path / "fork", ROOT, SHIPPED)
    for part in APART:
        shutil.rmtree(fork.folder / part)
    fork.train("", processes)
    whole = fork.go_back_to(2)
    assert "step_00000002.pt" in fork.train("", processes)
    assert_same_run(fork, whole, 4)
    assert [record["step"] for record in fork.records()] == [2, 4]
    for record in fork.records():
        assert 0 < record["val/loss"] < 10
        assert (fork.run_dir / record["sample"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("part", "flags"), [("log_relay", "--trackers tensorboard"), ("plumbing/images", "--data .")])
def test_without_a_part_the_rest_trains_and_its_job_is_refused(fork, unbroken, part, flags):
    shutil.rmtree(fork.folder / part)
    fork.train("--out-dir plain")
    assert_same_state(fork.checkpoint(30, "plain"), unbroken().checkpoint())
    shutil.copy(ROOT / "model.py", fork.folder)
    shutil.copy(ROOT / "data.py", fork.folder)
    errors = [line for line in fork.refusal(flags).splitlines() if line.startswith("error: ")]
    assert errors and all(part in line and len(line) < 200 for line in errors), errors


def source_files():
    """By module name."""
    paths = [*(ROOT / name for name in FOUR_FILES), *ROOT.glob("plumbing/**/*.py"), *ROOT.glob("log_relay/**/*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


def imports():
    """The project's modules that each of them imports, also inside its functions."""
    files = source_files()
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import, which this test cannot follow"
                submodules = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name] |= {each if each in files else node.module for each in submodules} & files.keys()
    return graph


def room_of(module):
    """None for the ground."""
    name = [*module.split("."), ""][1]
    return name if name and (ROOT / "plumbing" / name).is_dir() else None


def test_plumbing_imports_none_of_train_model_and_data():
    graph = imports()
    assert not graph["log_utils"]
    for module in graph.keys() - {"train", "model", "data"}:
        assert not graph[module] & {"train", "model", "data"}, module
        assert module.startswith("plumbing") or not any(name.startswith("plumbing") for name in graph[module]), module


def test_each_room_imports_only_from_those_below_it():
    for module, imported in imports().items():
        room = room_of(module)
        others = {room_of(name) for name in imported if name.startswith("plumbing")} - {room, None}
        if module.startswith("plumbing"):
            assert all(FLOORS[other] < FLOORS.get(room, 0) for other in others), module


def test_train_takes_from_a_room_only_what_it_names():
    assert {name for name in imports()["train"] if room_of(name)} == {f"plumbing.{room}" for room in FLOORS}


def test_no_imports_run_in_a_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # which raises at a circle
    assert order.index("log_utils") < order.index("train")
