"""What must hold of the top-level scripts in any fork, whatever it has done to them."""

import shutil

import pytest
import torch

from harness import BARE, OWN_SCRIPTS, REFRESH, ROOT, assert_same_run, edited_scripts, without_timings

FLAGS = f"{BARE} --steps 8 --batch-size 12 --micro-batch-size 3 --log-every 1 --eval-every 4 --save-every 4"


def train_with_own(fork, script, processes):
    if not (ROOT / script).exists():
        pytest.skip(f"this fork has no {script}")
    for path in ROOT.glob("*.py"):  # it may have added modules
        if path.name not in ("model.py", "data.py", "train.py"):
            shutil.copy(path, fork.folder)
    shutil.copy(ROOT / script, fork.folder / "train.py")
    job = fork.start(FLAGS, processes, base="")
    job.wait_until(lambda: job.process.poll() is not None)
    if not OWN_SCRIPTS and any(f"from '{name}'" in job.output for name in ("model", "data")):  # an ImportError's words
        pytest.skip(f"{script} needs more than the tests' model and data have; use python -m plumbing.verify")
    return job.finish()


@pytest.mark.parametrize("processes", [0, 2])
def test_train_runs_and_resumes_exactly(fork, processes):
    train_with_own(fork, "train.py", processes)
    assert not torch.equal(*(fork.checkpoint(step)["model"]["layers.0.weight"] for step in (4, 8)))
    whole = fork.go_back_to(4)
    assert "resuming from" in train_with_own(fork, "train.py", processes)
    assert_same_run(fork, whole, 8)


def test_train_minimal_runs_and_resumes_exactly(fork):
    train_with_own(fork, "train_minimal.py", 0)
    whole = fork.go_back_to(4)
    train_with_own(fork, "train_minimal.py", 0)
    torch.testing.assert_close(fork.checkpoint(8)["model"], whole.checkpoint(8)["model"], rtol=0, atol=0)
    assert without_timings(fork.records())[-1] == without_timings(whole.records())[-1]


def test_the_pristine_copies_are_the_scripts():
    if edited_scripts() and not OWN_SCRIPTS:
        pytest.skip("this fork has edited its scripts")
    assert not edited_scripts(), f"the copies are stale; run: {REFRESH}"
