"""Runs train.py as it stands, on the model and data of toy.py, and compares it with plain PyTorch and with itself.

If you change on purpose what a step computes, make the same change in `by_hand`.
"""

import copy
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toy import FAULT_STEP, TRAIN_SIZE, VAL_SIZE, DataConfig, Line, build_datasets, build_optimizer

ROOT = Path(__file__).parents[1]
STEPS = 12
FLAGS = f"""
    --out-dir run --device cpu --amp off --steps {STEPS} --lr 0.1 --warmup-steps 3 --decay-fraction 0.25
    --weight-decay 0.05 --max-grad-norm 2 --ema-decay 0.45 --log-every 1 --eval-every 3 --save-every 4 --keep 2
"""
FULL_BATCH = f"--batch-size {TRAIN_SIZE} --micro-batch-size 5"  # the order does not count, and the last cut is short
NOISY = "--batch-size 8 --micro-batch-size 3 --noise 0.2"  # the order and every draw count
RATES = [0.1 / 3, 0.2 / 3, *[0.1] * 8, 0.2 / 3, 0.1 / 3]


def train(folder, flags, processes=1, fault="", succeeds=True):
    """Starts or resumes the run in `folder`, and returns the finished process."""
    for name in ("train.py", "log_utils.py"):
        shutil.copy(ROOT / name, folder)
    for name in ("model.py", "data.py"):
        shutil.copy(ROOT / "tests/toy.py", folder / name)
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(torchrun if processes > 1 else []), "train.py", *f"{FLAGS} {flags}".split()]
    env = os.environ | {"FAULT": fault, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}  # for modules of your own
    job = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert (job.returncode == 0) == succeeds, job.stdout + job.stderr
    return job


def records(folder):
    """Without what depends on the clock."""
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if not k.startswith(("time", "perf/"))} for line in lines]


def column(folder, key):
    return {record["step"]: record[key] for record in records(folder) if key in record}


def checkpoint(folder, name=f"step_{STEPS:08d}"):
    return torch.load(folder / f"run/checkpoints/{name}.pt", weights_only=True)


def saved_steps(folder):
    return sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("run/checkpoints/step_*.pt"))


def by_hand(skipped_step=None):
    """The run of FULL_BATCH in plain PyTorch. Returns what is known after each step."""
    train_set, val_set, _ = build_datasets(DataConfig())
    train_batch = torch.utils.data.default_collate([train_set[index] for index in range(TRAIN_SIZE)])
    val_batch = torch.utils.data.default_collate([val_set[index] for index in range(VAL_SIZE)])
    model, average = Line(), Line().eval()
    optimizer = build_optimizer(model, None, lr=0.1, weight_decay=0.05)
    steps = {}
    for step, rate in enumerate(RATES, start=1):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.param_groups[1]["lr"] = rate / 2
        optimizer.zero_grad()
        loss = model(train_batch)["loss"]
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        if step != skipped_step:
            optimizer.step()
            decay = min(0.45, step / (step + 9))
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data = decay * mean.data + (1 - decay) * weight.data
        known = {"train/loss": loss.item(), "grad_norm": norm.item(), "val/loss": average(val_batch)["loss"].item()}
        steps[step] = known | copy.deepcopy({"model": model.state_dict(), "ema": average.state_dict()})
    return steps


def assert_column(folder, key, steps):
    expected = by_hand()
    assert column(folder, key) == pytest.approx({step: expected[step][key] for step in steps}, rel=1e-4)


def assert_same_weights(folder, other, tolerance=0.0):
    for part in ("model", "ema"):
        torch.testing.assert_close(checkpoint(folder)[part], checkpoint(other)[part], rtol=0, atol=tolerance)


def assert_same_run(folder, other):
    assert_same_weights(folder, other)
    assert records(folder) == records(other)
    assert checkpoint(folder, "best")["step"] == checkpoint(other, "best")["step"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("by_hand"))  # the toy model writes a file


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two processes"])
def full_batch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full_batch")
    train(folder, FULL_BATCH, request.param)
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, NOISY)
    return folder


def test_the_rate_warms_up_stays_and_decays(full_batch):
    assert list(column(full_batch, "lr").values()) == pytest.approx(RATES)


def test_the_gradient_is_the_whole_batchs_and_is_clipped(full_batch):
    assert_column(full_batch, "grad_norm", range(1, STEPS + 1))
    assert_column(full_batch, "train/loss", range(1, STEPS + 1))
    torch.testing.assert_close(checkpoint(full_batch)["model"], by_hand()[STEPS]["model"])
    norms = column(full_batch, "grad_norm").values()
    assert min(norms) < 2 < max(norms), "this test needs steps that are clipped, and steps that are not"


def test_the_ema_follows_the_weights(full_batch):
    torch.testing.assert_close(checkpoint(full_batch)["ema"], by_hand()[STEPS]["ema"])


def test_validation_counts_each_item_once_and_the_ema_is_scored_and_sampled(full_batch):
    assert_column(full_batch, "val/loss", [3, 6, 9, 12])
    sample = full_batch / f"run/samples/step_{STEPS:08d}.txt"
    assert float(sample.read_text()) == pytest.approx(by_hand()[STEPS]["ema"]["bias"].item(), abs=1e-5)


def test_the_newest_checkpoints_and_the_best_one_stay(full_batch):
    assert saved_steps(full_batch) == [8, 12]
    losses = column(full_batch, "val/loss")
    best = checkpoint(full_batch, "best")
    assert best["step"] == min(losses, key=losses.get)
    assert 3 < best["step"] < STEPS, "this test needs a loss that falls and rises"
    torch.testing.assert_close(best["ema"], by_hand()[best["step"]]["ema"])


def test_each_epoch_has_each_example_once_in_a_new_order(unbroken):
    seen = list(map(int, (unbroken / "seen.txt").read_text().split()))
    assert len(seen) == STEPS * 8
    epochs = [seen[start : start + TRAIN_SIZE] for start in range(0, 4 * TRAIN_SIZE, TRAIN_SIZE)]
    assert all(sorted(epoch) == list(range(TRAIN_SIZE)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


def test_a_signal_saves_and_the_resume_is_exact(unbroken, tmp_path):
    assert train(tmp_path, NOISY, fault="signal", succeeds=False).returncode == 128 + signal.SIGTERM
    assert saved_steps(tmp_path) == [4, FAULT_STEP]
    train(tmp_path, NOISY)
    assert_same_run(tmp_path, unbroken)


def test_a_signal_to_one_of_two_processes_saves_and_one_process_goes_on(unbroken, tmp_path):
    train(tmp_path, f"{NOISY} --log-every 0", processes=2, fault="signal", succeeds=False)  # so nothing else is due
    assert saved_steps(tmp_path) == [4, FAULT_STEP]
    train(tmp_path, NOISY)
    assert_same_weights(tmp_path, unbroken, tolerance=1e-5)


def test_a_torn_checkpoint_is_set_aside_and_the_one_before_is_used(unbroken, tmp_path):
    shutil.copytree(unbroken / "run", tmp_path / "run")
    newest = tmp_path / f"run/checkpoints/step_{STEPS:08d}.pt"
    torn = newest.read_bytes()[:2000]
    newest.write_bytes(torn)
    train(tmp_path, NOISY)
    assert len((tmp_path / "seen.txt").read_text().split()) == 4 * 8
    assert newest.with_suffix(".damaged").read_bytes() == torn
    assert_same_run(tmp_path, unbroken)


def test_a_nan_stops_the_run_before_it_is_logged_or_saved(tmp_path):
    job = train(tmp_path, FULL_BATCH, fault="nan", succeeds=False)
    assert f"not finite at step {FAULT_STEP};" in job.stderr
    assert saved_steps(tmp_path) == [4]
    assert_column(tmp_path, "train/loss", range(1, FAULT_STEP))


def test_a_nan_can_be_skipped(tmp_path):
    train(tmp_path, f"{FULL_BATCH} --skip-bad-steps 1", fault="nan")
    expected = by_hand(skipped_step=FAULT_STEP)[STEPS]
    for part in ("model", "ema"):
        torch.testing.assert_close(checkpoint(tmp_path)[part], expected[part])
