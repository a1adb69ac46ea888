"""Gradients, metrics, data order, the schedule and the EMA, against answers worked out here."""

import itertools
import json
import math
import os
import pty
import select
import subprocess
import sys
import termios
from collections import Counter, UserDict, namedtuple

import pytest
import torch

from harness import BASE, TESTS, assert_same_run, assert_same_state, import_file, read_lines
from plumbing.data.order import examples_at
from plumbing.moving import move

task_model, task_data = import_file(TESTS / "task/model.py"), import_file(TESTS / "task/data.py")
NO_NOISE = "--dropout 0 --augment 0 --momentum 0 --weight-decay 0 --warmup-steps 0 --decay-fraction 0"
EVERY_STEP = "--save-every 1 --keep 100"


def full_batch(weights, first, count):
    """Plain PyTorch: the loss and accuracy over all tokens at once."""
    layers = task_model.Tagger(task_model.ModelConfig(dropout=0), 3).layers
    layers.load_state_dict({key.removeprefix("layers."): value for key, value in weights.items()})
    pairs = [task_data.Sequences(count, first, 0)[i]["pair"] for i in range(count)]
    inputs, targets = (torch.cat(parts) for parts in zip(*pairs, strict=True))
    logits, targets = layers(inputs[targets >= 0]), targets[targets >= 0]
    return layers, torch.nn.functional.cross_entropy(logits, targets), (logits.argmax(1) == targets).float().mean()


@pytest.mark.parametrize(
    ("processes", "flags", "clip", "tolerance"),
    [
        (3, "", 0, 1e-4),
        (0, "--micro-batch-size 1", 0.05, 1e-4),  # some micro-batches have no weight, and a NaN loss
        (2, "--amp fp16 --weight-gain 100000", 0, 3e-3),  # its first step overflows, and finds the loss scale
        (0, "--amp bf16", 0, 3e-2),
    ],
)
def test_a_step_equals_full_batch_pytorch(fork, processes, flags, clip, tolerance):
    fork.train(f"{NO_NOISE} {EVERY_STEP} --train-size 24 --steps 2 --lr 1 --max-grad-norm {clip} {flags}", processes)
    before, after, record = fork.checkpoint(1), fork.checkpoint(2), fork.records()[-1]
    layers, loss, accuracy = full_batch(before["model"], 0, 24)
    loss.backward()
    norm = torch.cat([p.grad.flatten() for p in layers.parameters()]).norm().item()
    assert norm > clip
    for name, parameter in layers.named_parameters():
        moved = (parameter - after["model"][f"layers.{name}"]) / (0.5 if name.endswith("bias") else 1)
        torch.testing.assert_close(moved, parameter.grad * (clip / norm if clip else 1), atol=tolerance, rtol=0)
    _, val_loss, val_accuracy = full_batch(after["ema"], 1000, 17)
    expected = {"train/loss": loss.item(), "grad_norm": norm, "val/loss": val_loss.item()}
    expected |= {"train/items": 24, "val/items": 17, "val/highest": 1016, "epoch": 2}
    if "amp" not in flags:
        expected |= {"train/accuracy": accuracy.item(), "val/accuracy": val_accuracy.item()}
    assert {key: record[key] for key in expected} == pytest.approx(expected, abs=tolerance)
    assert not record.get("skipped_steps")


def test_the_number_of_processes_does_not_matter_but_the_seed_does(unbroken):
    one = unbroken()
    for processes in (2, 3):
        assert_same_state(one.checkpoint(), unbroken("", processes).checkpoint(), 1e-5)
        assert unbroken("", processes).records()[-1]["val/loss"] == pytest.approx(
            one.records()[-1]["val/loss"], abs=1e-5
        )
    with pytest.raises(AssertionError):
        assert_same_state(one.checkpoint(), unbroken("--seed 1").checkpoint(), 1e-2)


def test_each_epoch_visits_each_example_once_and_no_noise_repeats(fork):
    assert "Traceback" not in fork.train("--train-size 48 --steps 9 --workers 2", 2, TRACE="trace", ENDLESS_JOINS="")
    passes = read_lines(fork.folder / "trace")
    epochs = [[line["numbers"] for line in passes if (line["step"] - 1) // 2 == epoch] for epoch in range(4)]
    for epoch in epochs:
        assert sorted(number for numbers in epoch for number in numbers) == list(range(48))
        assert sorted(map(len, epoch)) == [4, 4] + [5] * 8
    assert len({str(sorted(epoch)) for epoch in epochs}) == 4
    draws = [round(draw, 7) for line in passes for draw in line["draws"]]
    assert len(set(draws)) == len(draws) == 9 * 5 * 6


def test_the_order_is_a_fair_shuffle_at_any_size_and_step():
    for length in (1, 2, 3, 16, 17, 1000, 20011):
        for epoch in (0, 1, 10**9):
            assert sorted(examples_at(0, length, epoch * length, length)) == list(range(length))
    orders = Counter(tuple(examples_at(5, 4, 4 * epoch, 4)) for epoch in range(12000))
    assert len(orders) == 24 and all(400 < count < 600 for count in orders.values())
    tenths = Counter(i // 10**14 for i in examples_at(0, 10**15, 10**17, 10000))  # no such permutation fits
    assert len(tenths) == 10 and min(tenths.values()) > 880


def test_every_kind_of_nesting_moves_to_the_device():
    class Fields(dict):
        pass

    Pair, x = namedtuple("Pair", "a b"), torch.ones(1)
    batch = UserDict(deep=[Fields(pair=Pair((x,), "text"))])
    moved = move(batch, "meta", pin=False)
    assert moved["deep"][0]["pair"].a[0].is_meta and moved["deep"][0]["pair"].b == "text"
    assert type(moved["deep"][0]) is Fields and batch["deep"][0]["pair"].a[0] is x


def test_the_schedule_and_the_ema_match_hand_values(fork):
    fork.train(f"{EVERY_STEP} --steps 10 --lr 0.12 --warmup-steps 4 --decay-fraction 0.3 --ema-decay 0.3 --extras")
    assert [r["lr"] for r in fork.records()] == pytest.approx(
        [0.03, 0.06, 0.09, 0.12, 0.12, 0.12, 0.12, 0.12, 0.08, 0.04]
    )
    assert fork.checkpoint(10)["optimizer"]["param_groups"][1]["lr"] == pytest.approx(0.02)
    for step, decay in {2: 2 / 11, 3: 3 / 12, 4: 0.3, 10: 0.3}.items():
        before, after = fork.checkpoint(step - 1), fork.checkpoint(step)
        for name in ("layers.0.weight", "norm.running_mean"):
            torch.testing.assert_close(
                after["ema"][name], decay * before["ema"][name] + (1 - decay) * after["model"][name]
            )
    assert after["ema"]["mask"].tolist() == [0, -math.inf]
    assert after["ema"]["norm.num_batches_tracked"] == after["ema"]["passes"] == 50  # counters are not averaged
    assert torch.equal(after["model"]["frozen.weight"], fork.checkpoint(1)["model"]["frozen.weight"])


def test_looking_changes_nothing(fork, unbroken):
    fork.train("--extras --ema-decay 0 --eval-every 1 --log-every 1 --save-every 3 --workers 1", ENDLESS_JOINS="")
    saved = fork.checkpoint()
    torch.testing.assert_close(saved["model"], unbroken("--extras").checkpoint()["model"], rtol=0, atol=0)
    torch.testing.assert_close(saved["model"], saved["ema"], rtol=0, atol=0)


def test_every_validation_draws_the_same_numbers_on_any_number_of_processes(zoo):
    flags = "--kind draws --generator global --lr 0"  # noise in the model and in the data, and weights that stay
    zoo.train(flags)
    zoo.train(f"{flags} --out-dir two --workers 1", 2)
    zoo.train(f"{flags} --out-dir other --seed 1")
    first, *rest = (r for r in zoo.records() + zoo.records("two") if "val/loss" in r)
    assert first["val/distinct_draws"] == 3 and len(rest) == 3
    for record in rest:
        assert (record["val/loss"], record["val/draw"]) == pytest.approx((first["val/loss"], first["val/draw"]))
    assert zoo.records("other")[-1]["val/draw"] != first["val/draw"]


@pytest.mark.parametrize("processes", [0, 2])
def test_the_speed_is_that_of_the_whole_batch_since_the_last_record(unbroken, processes):
    for before, record in itertools.pairwise(unbroken("", processes).records()):
        examples = 24 * (record["step"] - before["step"])
        assert record["perf/examples_per_second"] * record["perf/seconds"] == pytest.approx(examples)
        assert 0 < record["perf/seconds"] < record["time"] - before["time"] + 1e-3
        assert 0 < record["perf/data_wait_fraction"] < 1


def test_the_runs_folder(unbroken):
    run = unbroken()
    records, saved = run.records(), run.checkpoint()
    assert [r["step"] for r in records] == sorted({*range(2, 31, 2), 5, 15, 25})
    assert [r["step"] for r in records if "val/loss" in r] == [10, 20, 30]
    assert {"time", "epoch", "lr", "perf/examples_per_second", "perf/eval_seconds", "perf/save_seconds"} < set(
        records[-1]
    )
    assert 0 < records[-1]["perf/data_wait_fraction"] < 1
    assert run.saved_steps() == [20, 25, 30]
    assert {"format", "step", "config", "info", "model", "ema", "optimizer", "record"} <= set(saved)
    assert set(saved["config"]) == {"train", "model", "data"}
    assert json.loads((run.run_dir / "config.json").read_text())["torch_version"] == torch.__version__
    first, _, last = (json.loads((run.run_dir / r["sample"]).read_text()) for r in records if "sample" in r)
    assert (first["numbers"], first["draw"]) == (last["numbers"], last["draw"])
    assert last["numbers"] == list(range(1000, 1008))
    assert last["bias"] == saved["ema"]["layers.0.bias"].tolist()


def test_an_fp16_overflow_is_a_counted_skipped_step(fork):
    fork.train(f"--amp fp16 --loss-gain 300 --log-every 1 {EVERY_STEP} --steps 14")
    records = fork.records()
    assert [r["skipped_steps"] for r in (records[0], records[1], records[-1])] == [1, 1, 0]
    assert records[0]["grad_norm"] is None
    assert fork.checkpoint(14)["bad_steps"]["loss_scale"] <= 65536 / 2 ** sum(r["skipped_steps"] for r in records)
    first, second, last = (fork.checkpoint(step)["model"]["layers.0.weight"] for step in (1, 2, 14))
    assert torch.equal(first, second) and not torch.equal(first, last)


def test_compile_trains_alike_and_settles(fork, unbroken):
    flags = "--dropout 0 --micro-batch-size 12"
    output = fork.train(f"{flags} --compile", FAULT="forbid_recompile:1:0", TORCH_LOGS="graph_breaks")
    assert "Graph break" not in output
    assert_same_state(fork.checkpoint(), unbroken(flags).checkpoint(), 1e-4)


def test_tiny_training_set_and_no_validation(fork):
    flags = "--train-size 3 --val-size 0 --steps 4 --keep 1 --keep-every 3 --save-every 1"
    output = fork.train(flags, 2, literal=True, FAULT="list_threads:0:0")  # the order of imports matters to the exit
    assert "threads:" in output and "gloo" not in output  # one that outlives Python can abort the exit
    assert fork.records()[-1]["epoch"] == 32 and "val/loss" not in fork.records()[-1]
    assert json.loads((fork.run_dir / fork.records()[-1]["sample"]).read_text())["numbers"] == [0, 1, 2]
    assert fork.saved_steps() == [3, 4]


def test_a_step_with_no_weight_moves_nothing(fork):
    fork.train(f"{NO_NOISE} {EVERY_STEP} --train-size 1 --steps 2")
    assert [(r["train/loss"], r["grad_norm"]) for r in fork.records()] == [(None, 0), (None, 0)]
    torch.testing.assert_close(fork.checkpoint(1)["model"], fork.checkpoint(2)["model"], rtol=0, atol=0)


def test_unused_parameters_name_the_flag_that_makes_them_work(fork, unbroken):
    flags = "--unused --micro-batch-size 2"
    assert "pass --find-unused-parameters" in fork.refusal(flags, 2)
    assert not fork.saved_steps()
    fork.train(f"{flags} --find-unused-parameters", 2)
    assert_same_state(fork.checkpoint(), unbroken(flags).checkpoint(), 1e-5)


def test_torchrun_on_one_process_is_plain_python(fork, unbroken):
    output = fork.train("", 1, literal=True)
    assert_same_run(fork, unbroken())
    assert "\r" not in output
    assert sum(line.startswith("step ") for line in output.splitlines()) == len(fork.records())


@pytest.mark.parametrize(("width", "has_room"), [(200, True), (75, False)])
def test_a_terminal_gets_a_bar_with_the_steps_the_rate_and_the_metrics_that_fit(fork, width, has_room):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, width))
    command = [sys.executable, "train.py", *BASE.split(), "--steps=4"]
    subprocess.run(command, cwd=fork.folder, stdout=terminal, check=True)
    output = b"".join(os.read(screen, 4096) for _ in iter(lambda: select.select([screen], [], [], 0)[0], [])).decode()
    assert "step 2 " not in output
    bar, record = [line for line in output.splitlines() if "4/4" in line][-1].rstrip(), fork.records()[-1]
    assert f"loss {record['train/loss']:.5g}  lr 0.1" in bar and bar.endswith("]")
    assert (f"  accuracy {record['train/accuracy']:.5g}" in bar) == has_room


def test_a_run_says_that_it_validates_the_ema(zoo):
    assert "validation, samples and best.pt use the EMA's weights; --ema-decay 0 turns that off" in zoo.train()
    assert "EMA" not in zoo.train("--ema-decay 0 --out-dir raw")


@pytest.mark.parametrize("processes", [0, 2])
def test_what_ten_steps_cost(fork, processes):
    fork.train("--log-every 20 --eval-every 0 --save-every 0 --augment 0", processes, FAULT="count:5:0")
    counts = json.loads((fork.folder / "counts.json").read_text())
    assert counts["Optimizer.step#SGD.step"] in (9, 10, 11)
    collectives = {"c10d::allreduce_": 30} if processes else {}  # the gradient, the total weight and the vote
    assert {key: n for key, n in counts.items() if key.startswith("c10d::")} == collectives
    assert counts.get("aten::_local_scalar_dense", 0) == 0


def test_memory_is_flat_over_ten_thousand_steps(fork):
    fork.edit("train.py", '"lr": rec', '"rss": __import__("psutil").Process().memory_info().rss, "lr": rec')
    fork.train(
        "--steps 10000 --batch-size 1 --train-size 100000000 --log-every 100 --eval-every 1000 --save-every 1000",
        PYTHONPATH="",
    )
    sizes = {record["step"]: record["rss"] for record in fork.records()}
    assert sizes[10000] - sizes[2000] < 3 * 2**20
