"""The four files are the template. Each other part can be deleted, and stands alone."""

import ast
import graphlib
import shutil

import pytest
import torch

from harness import ROOT, TESTS, Fork, assert_same_run, assert_same_state

FOUR_FILES = ["data.py", "log_utils.py", "model.py", "train.py"]
SHIPPED = "--out-dir run --device cpu --steps 4 --batch-size 128 --micro-batch-size 32 --save-every 2 --eval-every 2"
SHIPPED += " --width 8 --depth 1 --sample-steps 1 --image-size 4"
PLUMBING = [path for path in ROOT.glob("plumbing/[!_]*") if path.suffix == ".py" or path.is_dir()]
PARTS = sorted([*(str(path.relative_to(ROOT)) for path in PLUMBING), "log_relay"])


def delete(fork, part):
    path = fork.folder / part
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


@pytest.mark.parametrize("processes", [0, 2])
def test_the_four_files_train_validate_sample_save_and_resume(tmp_path, processes):
    fork = Fork(tmp_path / "fork", ROOT, SHIPPED)
    delete(fork, "plumbing")
    delete(fork, "log_relay")
    assert sorted(path.name for path in fork.folder.iterdir()) == FOUR_FILES
    fork.train("", processes)
    whole = fork.go_back_to(2)
    assert "step_00000002.pt" in fork.train("", processes)
    assert_same_run(fork, whole, 4)
    assert [record["step"] for record in fork.records()] == [2, 4]
    for record in fork.records():
        assert 0 < record["val/loss"] < 10
        assert (fork.run_dir / record["sample"]).read_bytes().startswith(b"\x89PNG")


# Each of these runs a job that needs one part, and returns its output.


def with_flags(flags):
    return lambda fork: fork.refusal(flags)


def with_data(source, flags=""):
    def ask(fork):
        fork.append("data.py", source)
        return fork.refusal(flags)

    return ask


def state_that_differs_by_rank(fork):
    fork.edit("model.py", '"steps_done": 0}', '"steps_done": 0, "rank": RANK}')
    return fork.refusal("", 2)


def images(fork):
    shutil.copy(ROOT / "model.py", fork.folder)
    shutil.copy(ROOT / "data.py", fork.folder)
    return fork.refusal("--data .")


def an_older_run(fork):
    shutil.copytree(TESTS / "stored/a9de1c8/adam", fork.run_dir)
    return fork.refusal()


def a_state_dict(fork):
    torch.save({"weight": torch.ones(1)}, fork.folder / "weights.pt")
    return fork.refusal("--init-from weights.pt")


def restarts_on_two_nodes(fork):
    """As torchrun would tell two nodes."""
    fork.append("data.py", 'os.environ |= {"TORCHELASTIC_MAX_RESTARTS": "1", "GROUP_WORLD_SIZE": "2"}')
    return fork.refusal("", 2)


A_STREAM = """
def build_datasets(config, build=build_datasets):
    train, val, info = build(config)
    return (train[index] for index in range(1000)), val, info
"""
A_TYPE_FOR_A_FLAG = """
@dataclass
class DataConfig(DataConfig):
    dtype: torch.dtype = torch.float32
"""
JOBS = {
    "log_relay": with_flags("--trackers tensorboard"),
    "plumbing/by_rank.py": state_that_differs_by_rank,
    "plumbing/data": with_data(A_STREAM),
    "plumbing/epochs.py": with_data("Sequences.set_epoch = lambda self, epoch: None"),
    "plumbing/frozen.py": with_flags("--extras --save-frozen=false"),
    "plumbing/half_weights.py": with_flags("--half-weights"),
    "plumbing/images": images,
    "plumbing/named_values.py": with_data(A_TYPE_FOR_A_FLAG, "--dtype half"),
    "plumbing/older.py": an_older_run,
    "plumbing/other_weights.py": a_state_dict,
    "plumbing/restarts.py": restarts_on_two_nodes,
}


@pytest.mark.parametrize("part", PARTS)
def test_without_a_part_the_rest_trains_and_its_job_is_refused(fork, unbroken, part):
    delete(fork, part)
    fork.train("--out-dir plain")
    assert_same_state(fork.checkpoint(30, "plain"), unbroken().checkpoint())
    if part != "plumbing/verify.py":  # a command of its own, which nothing asks for
        errors = [line for line in JOBS[part](fork).splitlines() if line.startswith("error: ")]
        assert errors and all(part.removesuffix(".py") in line and len(line) < 200 for line in errors), errors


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


def part_of(module):
    return next((part for part in PARTS if source_files()[module].is_relative_to(ROOT / part)), None)


def test_no_part_imports_the_loop_or_another_part():
    graph = imports()
    assert graph["train"] == {"log_utils", "model", "data"} and not graph["log_utils"]
    for module in filter(part_of, graph):
        assert "train" not in graph[module], module
        assert set(map(part_of, graph[module])) <= {part_of(module), None}, module


def test_no_imports_run_in_a_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # which raises at a circle
    assert order.index("log_utils") < order.index("train")
