"""plumbing.verify, on sound forks and on planted faults."""

import re
import signal
import sys

import psutil
import pytest

from harness import ALL_LITERAL, DEVICE, TESTS, Fork, pid_in, wait_until_gone

ROWS = {
    "twice": "The same command twice",
    "resumed": "Stopped and resumed",
    "rebuilt": "Loaded into a model built under another seed",
    "processes": "One process against two",
    "workers": "No workers against two",
    "cuts": "Whole micro-batches against small ones",
    "unwatched": "With and without validation and samples",
}
# The command, with its runs forked from a server that has imported torch. That spares nine tenths of the time.
WARM = f"""
import os, runpy, subprocess, sys
sys.path.append({str(TESTS)!r})
import warm
server, popen = warm.Server(os.environ), subprocess.Popen
def start(command, env, stdout, **_):
    return server.start(command, os.getcwd(), env, f"/proc/{{os.getpid()}}/fd/{{stdout.fileno()}}")
subprocess.Popen = start
runpy.run_module("plumbing.verify", run_name="__main__")
"""


@pytest.fixture
def fork(tmp_path):
    yield (fork := Fork(tmp_path / "fork", TESTS / "verify/faults"))
    for job in fork.jobs:
        job.kill()


def start(fork, flags, literal=False, **env):
    command = ["-m", "plumbing.verify"] if literal or ALL_LITERAL or sys.platform != "linux" else ["-c", WARM]
    return fork.spawn(sys.executable, *command, "--device", DEVICE, "--batch-size", 16, *flags.split(), **env)


def rows_that(verdict, output):
    assert all(len(re.findall(f"^{title}: ", output, re.MULTILINE)) == 1 for title in ROWS.values()), output
    return " ".join(row for row, title in ROWS.items() if f"{title}: {verdict}" in output)


def test_a_sound_fork_holds_and_its_run_is_left_alone(fork):
    """Its data is drawn from the seed, which the row that builds the model under another must not blame."""
    fork.run_dir.mkdir()
    (fork.folder / "flags.txt").write_text("--epochs 3 --out-dir run  # a comment\n--trackers no_such:tracker\n")
    output = start(fork, "@flags.txt --lr 0.05 --warmup-steps 0 --micro-batch-size 5").finish()
    assert rows_that("holds", output) == " ".join(ROWS)
    assert not list(fork.run_dir.iterdir()) and not (fork.folder / "runs").exists()


def test_each_fault_is_found_in_its_row_and_at_its_step(fork):
    output = start(fork, "--faults counter,rank,curriculum,no_weight,look,unsaved_draw").finish(1)
    assert rows_that("holds", output) == "twice"
    for row, step in {"resumed": 4, "rebuilt": 4, "processes": 1, "workers": 2, "cuts": 1, "unwatched": 5}.items():
        assert f"{ROWS[row]}: FAILS: at step {step}, train/loss is " in output


@pytest.mark.parametrize(
    ("flags", "failing", "unknown"),
    [
        ("--dropout 0.2 --augment 0.1", "", "cuts"),
        ("--batch-norm --lr 0.05 --warmup-steps 0", "", "cuts"),
        ("--amp bf16 --micro-batch-size 3", "", ""),
        ("--faults unseeded", "twice", "resumed rebuilt processes workers cuts unwatched"),
        ("--faults kernel,rank", "twice processes", ""),
        ("--faults own_generator", "resumed processes workers", ""),
        ("--faults queue,splits_itself,shared_handle,sample", "resumed processes workers unwatched", ""),
        ("--faults class_weights", "cuts", ""),
        ("--faults teacher", "resumed", ""),
        ("--faults reference,per_example", "resumed cuts", ""),
        ("--faults counter_on_rank_1", "resumed processes", ""),
    ],
)
def test_verdicts(fork, flags, failing, unknown):
    output = start(fork, flags).finish(1 if failing else 0)
    assert (rows_that("FAILS", output), rows_that("cannot be told", output)) == (failing, unknown), output


def test_validation_shows_a_missing_weight_in_spite_of_dropout(fork):
    fork.edit("data.py", "torch.randn(count, 5, 4)", "torch.randn(count, 5, 4, generator=torch.manual_seed(count))")
    output = start(fork, "--faults no_weight --dropout 0.2").finish(1)
    assert rows_that("FAILS", output) == "cuts" and "at step 2, val/loss is " in output


HALVES_ALIKE = """
def build_datasets(config):
    rows = torch.randn(16, 5, 4, generator=torch.Generator().manual_seed(0))
    order = examples_at(0, 16, 0, 16)  # each half of a batch, and of validation, gets as many long rows
    items = {index: (rows[index], torch.arange(5) <= 4 * (place % 2)) for place, index in enumerate(order)}
    return Epochs(items), [items[index] for index in order], {}

class Epochs(dict):
    def set_epoch(self, epoch):
        order = examples_at(0, 16, 16 * epoch, 16)
        self.update({index: (self[index][0], torch.arange(5) <= 4 * (place % 2)) for place, index in enumerate(order)})
"""


@pytest.mark.parametrize("fault", ["no_weight", "class_weights", "ignored_labels"])
def test_a_missing_weight_is_found_although_the_halves_weigh_the_same(fork, fault):
    fork.append("data.py", f"from plumbing.data.order import examples_at\n{HALVES_ALIKE}")
    output = start(fork, f"--faults {fault} --verify-steps 4").finish(1)
    assert rows_that("FAILS", output) == "cuts" and '"weight"' in output


def test_the_literal_command_finds_the_order_of_a_set(fork):
    assert rows_that("FAILS", start(fork, "--faults set_order", literal=True).finish(1)).startswith("twice")


def test_a_crash_is_shown_as_the_forks_error(fork):
    output = start(fork, "--faults crash").finish(1)
    assert "error: the run ends with an error" in output and "ZeroDivisionError: planted" in output
    assert "verify.py" not in output


def test_ctrl_c_leaves_nothing(fork, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    job = start(fork, "--faults wait", literal=True, TMPDIR=str(scratch))
    run = psutil.Process(pid_in(job, fork.folder / "waiting"))
    assert list(scratch.glob("verify_*"))
    job.process.send_signal(signal.SIGINT)
    assert "Traceback" not in job.finish(130)
    wait_until_gone([run])
    assert not list(scratch.glob("verify_*"))
