"""best.pt and the run's folder are what they claim to be, and the messages name the right cause."""

import json
import os
import signal

import psutil
import pytest
import torch

from by_hand import loss_of, model_with
from harness import assert_same_state, copy_run, pid_in, recipes

VAL = range(1000, 1007)
KILL = """
def save_sample(model, batch, stem):
    if stem.name.endswith(os.environ.get("KILL_AT", "never")):
        os.kill(os.getpid(), 9)
"""


def best_of_the_log(fork, key="val/loss", sign=1):
    return min((sign * record[key], record["step"]) for record in fork.records() if key in record)


def best(fork):
    return fork.checkpoint("best")["score"], fork.checkpoint("best")["step"]


def val_loss_in(output):
    return float(output.split("val/loss ")[1].split()[0])


@pytest.mark.parametrize("links", [True, False], ids=["kept", "rebuilt"])
def test_after_a_rollback_the_best_is_of_the_steps_that_stand(zoo, links):
    zoo.append("model.py", KILL)
    zoo.apply(recipes()["Early stopping"])
    flags = "--steps 30 --eval-every 2 --save-every 14 --lr 0.003 --background-saves false"
    zoo.train(flags, KILL_AT="26", code=-9)
    assert best(zoo)[1] == 24
    if not links:  # as an earlier release leaves it
        zoo.run_dir.joinpath("checkpoints/best_previous.pt").unlink()
    output = zoo.train(f"{flags} --lr 1e-5")
    assert "best.pt is of step 24" in output and "finished at step 30" in output
    assert best(zoo) == best_of_the_log(zoo)
    assert torch.load(zoo.run_dir / "checkpoints/best.abandoned")["step"] == 24


def test_a_rollback_brings_back_a_best_that_has_no_checkpoint_of_its_own(zoo):
    zoo.append("model.py", KILL)
    flags = "--steps 10 --eval-every 2 --save-every 5 --lr 0.01 --background-saves false"
    zoo.train(f"{flags} --steps 20", KILL_AT="08", code=-9)
    zoo.train(f"{flags} --lr 1")  # which only makes it worse
    assert best(zoo) == best_of_the_log(zoo) and best(zoo)[1] == 4
    assert loss_of(model_with(zoo.checkpoint("best")["ema"]), VAL).item() == pytest.approx(best(zoo)[0])


def test_a_score_of_another_metric_is_no_rival(zoo):
    zoo.train()
    zoo.edit("train.py", 'lowest="val/loss"', 'lowest="val/items"')
    assert "chosen by another metric" in zoo.train("--steps 12")
    assert best(zoo) == (7, 12) and (zoo.run_dir / "checkpoints/best.abandoned").exists()


def test_eval_only_scores_the_file_that_is_named_and_a_resume_passes_over_it(zoo):
    zoo.train("--val-sizes 5")
    early = "--init-from run/checkpoints/step_00000002.pt"
    output = zoo.train(f"--out-dir run --eval-only {early}", base="")
    expected = loss_of(model_with(zoo.checkpoint(2)["ema"]), VAL[:5]).item()
    assert "\nstep 2 " in output and val_loss_in(output) == pytest.approx(expected, rel=1e-4)
    assert "trained with --val-sizes [5], and is scored with [7]" in zoo.train(f"--eval-only {early}", base="")
    assert "a resume passes over it" in zoo.train(f"{early} --steps 9")


def test_files_of_others_are_set_aside_and_a_schedulers_log_needs_no_word(zoo):
    theirs = {"config.json": "{}", "metrics.jsonl": "mine", "metrics.jsonl.before": "older", "slurm.out": "log"}
    theirs |= {"samples/step_00000008.json": "drawn", "job.json": "job", "checkpoints/best.pt": "weights"}
    for name, text in theirs.items():
        (zoo.run_dir / name).parent.mkdir(exist_ok=True, parents=True)
        (zoo.run_dir / name).write_text(text)
    output = zoo.train()
    assert "run/metrics.jsonl.before.2" in output and "slurm.out" not in output and len(zoo.records()) == 8
    assert {text.encode() for text in theirs.values()} <= set(zoo.snapshot().values())
    assert "it is now" not in zoo.train("--steps 9")


def test_starting_over_from_the_runs_own_best_survives_a_kill_and_overwrites_nothing(zoo):
    zoo.append("model.py", KILL)
    zoo.train()
    trained = zoo.checkpoint("best")
    for _ in range(2):
        for path in zoo.run_dir.glob("checkpoints/step_*"):
            path.unlink()
        flags = "--init-from run/checkpoints/best.pt --save-every 0 --eval-every 2 --background-saves false"
        assert "starts over" in zoo.train(flags, KILL_AT="04", code=-9)  # by when it has a best.pt of its own
    zoo.train(flags)
    torch.save(trained, zoo.folder / "copy.pt")
    zoo.train(f"{flags} --init-from copy.pt --out-dir whole")
    assert_same_state(zoo.checkpoint(8), zoo.checkpoint(8, "whole"))
    steps = sorted(torch.load(path)["step"] for path in zoo.run_dir.glob("checkpoints/best.abandoned*"))
    assert steps == [2, 2, trained["step"]]
    assert "starting from run/checkpoints/best.pt" in zoo.train(f"{flags} --eval-only")  # the new one


STALLING = """
class Stalling(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from map(point, range(40))
        wait_for_a_dead_mount()

def build_datasets(config):
    return Stalling(), Points(1000, 3, config), {}
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_saves_while_a_stream_stalls(zoo, workers):
    zoo.append("data.py", STALLING)
    zoo.append("data.py", "torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 1000  # turns a slow exit into a hang")
    job = zoo.start(f"--save-every 0 --workers {workers}")
    pid_in(job, zoo.folder / "stuck")
    job.wait_until(lambda: len(zoo.records()) >= 2)
    job.process.send_signal(signal.SIGINT)
    assert "a second Ctrl-C would lose" in job.finish(128 + signal.SIGINT)
    assert zoo.saved_steps() in ([2], [3])


def test_a_killed_worker_is_named_and_the_steps_are_saved(zoo):
    job = zoo.start("--train-size 1000 --workers 1 --save-every 0 --steps 1000 --eval-every 1", STUCK_AT="500")
    worker = pid_in(job, zoo.folder / "stuck")
    psutil.Process(worker).kill()
    output = job.finish(1)
    assert f"(pid {worker}) for the training set was killed by SIGKILL, most likely for lack of memory" in output
    assert zoo.saved_steps() == [zoo.records()[-1]["step"]]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_smaller_keep_makes_room_first_and_spares_the_newest_whole_checkpoint(fork, unbroken):
    copy_run(unbroken(), fork)
    os.truncate(fork.run_dir / "checkpoints/step_00000030.pt", 1000)
    output = fork.refusal("--keep 1", FAULT="full_disk:30:0")
    assert "No space left on device: 'run/checkpoints/step_00000030.pt" in output and fork.saved_steps() == [25]
    assert ".damaged" not in fork.train().split("finished at step 30")[1]


def test_each_job_leaves_its_code_and_its_changed_flags(zoo):
    zoo.train("--steps 2")
    first = (zoo.folder / "model.py").read_bytes()
    zoo.append("model.py", "# edited")
    assert "the code differs from that in run/jobs/1: model.py\n" in zoo.train("--steps 4")
    assert (zoo.run_dir / "jobs/1/model.py").read_bytes() == first
    assert (zoo.run_dir / "jobs/2/model.py").read_text().endswith("# edited\n")
    note = json.loads((zoo.run_dir / "jobs/2/flags.json").read_text())
    assert note == {"step": 2, "changed": {"--steps": {"from": 2, "to": 4}}}
