"""Trains your own model.py and data.py for a few steps, with the flags of flags.txt, and compares runs that must agree.

`python -m plumbing.verify @tests/flags.txt` makes these comparisons and more.
"""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STEPS = 6
if not (ROOT / "plumbing/verify/__init__.py").exists():
    pytest.skip("these tests use plumbing/verify/, which this fork has deleted", allow_module_level=True)

from plumbing import verify  # noqa: E402


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        yield verify.Runs("train.py", ["@tests/flags.txt"], tmp_path_factory.mktemp("runs"), STEPS)


def assert_holds(row, runs):
    verdict = verify.judge(row, runs)
    if ": cannot be told: " in verdict:
        pytest.skip(verdict)
    assert verdict.endswith(": holds"), verdict


def test_training_moves_the_weights(runs):
    first, *_, last = map(verify.weights, verify.checkpoints(runs.base).values())
    if not first:
        pytest.skip("these checkpoints keep their weights in other files, as a sharded model's do")
    assert any(verify.distance(first[key], last[key]) for key in first if key.startswith("model."))


def test_a_resumed_run_is_the_unbroken_one(runs):
    assert_holds(verify.resumed, runs)


def test_two_processes_train_as_one_does(runs):
    assert_holds(verify.processes, runs)
