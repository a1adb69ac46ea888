"""best.pt and the run's folder are what they claim to be, and the messages name the right cause."""

import json
import os
import signal

import psutil
import pytest
import torch

from by_hand import loss_of, model_with
from harness import copy_run, pid_in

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


def test_after_a_rollback_the_best_is_of_the_steps_that_stand(zoo):
    zoo.append("model.py", KILL)
    flags = "--steps 30 --eval-every 2 --save-every 14 --lr 0.003 --background-saves false"
    zoo.train(flags, KILL_AT="26", code=-9)
    assert best(zoo)[1] == 24
    assert "best.pt is now best.abandoned" in zoo.train(f"{flags} --lr 1e-5")
    assert best(zoo) == best_of_the_log(zoo)
    assert torch.load(zoo.run_dir / "checkpoints/best.abandoned")["step"] == 24


def test_a_damaged_best_is_set_aside(zoo):
    zoo.train()
    os.truncate(zoo.run_dir / "checkpoints/best.pt", 1000)
    zoo.train("--steps 12")
    assert (zoo.run_dir / "checkpoints/best.damaged").stat().st_size == 1000 and best(zoo) == best_of_the_log(zoo)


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
    zoo.train("--steps 12")
    assert best(zoo) == (7, 8) and (zoo.run_dir / "checkpoints/best.abandoned").exists()


def test_eval_only_scores_the_file_that_is_named_and_a_resume_refuses_it(zoo):
    zoo.train("--val-sizes 5 --out-dir first")
    early = "--init-from first/checkpoints/step_00000002.pt"
    zoo.train(f"{early} --val-sizes 5")
    model = model_with(zoo.checkpoint(2, "first")["ema"])
    output = zoo.train(f"--out-dir run --eval-only {early}", base="")  # although that run began from it
    assert "\nstep 2 " in output and val_loss_in(output) == pytest.approx(loss_of(model, VAL[:5]).item(), rel=1e-4)
    output = zoo.train(f"--eval-only {early} --val-sizes 7", base="")
    assert val_loss_in(output) == pytest.approx(loss_of(model, VAL).item(), rel=1e-4)
    assert "did not begin from --init-from first" in zoo.refusal("--init-from first --steps 9")


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "checkpoints/best.pt", "samples/step_00000008.json"])
def test_a_folder_with_the_files_of_others_is_refused_but_not_for_a_schedulers_log(zoo, name):
    for each in (name, "slurm.out"):
        (zoo.run_dir / each).parent.mkdir(exist_ok=True, parents=True)
        (zoo.run_dir / each).write_text("{}")
    before = zoo.snapshot()
    assert f"run/{name} is not from a run of train.py" in zoo.refusal()
    assert zoo.snapshot() == before
    (zoo.run_dir / name).unlink()
    zoo.train("--steps 1")


def test_starting_over_from_the_runs_own_best_is_refused(zoo):
    zoo.train()
    for path in zoo.run_dir.glob("checkpoints/step_*"):
        path.unlink()
    before = zoo.snapshot()
    assert "choose another --out-dir" in zoo.refusal("--init-from run/checkpoints/best.pt")
    assert zoo.snapshot() == before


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


def test_a_killed_worker_ends_the_job(zoo):
    job = zoo.start("--train-size 1000 --workers 1 --steps 1000", STUCK_AT="500")
    worker = pid_in(job, zoo.folder / "stuck")
    psutil.Process(worker).kill()
    assert str(worker) in job.finish(1)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_smaller_keep_makes_room_first_and_spares_the_newest_whole_checkpoint(fork, unbroken):
    copy_run(unbroken(), fork)
    os.truncate(fork.run_dir / "checkpoints/step_00000030.pt", 1000)
    output = fork.refusal("--keep 1", FAULT="full_disk:30:0")
    assert "No space left on device" in output and fork.saved_steps() == [25]
    assert "the run is finished" in fork.train()


def test_each_job_leaves_its_code_and_its_changed_flags(zoo):
    zoo.train("--steps 2")
    first = (zoo.folder / "model.py").read_bytes()
    zoo.append("model.py", "# edited")
    (zoo.folder / "keys.py").write_text("KEY = 1")
    zoo.train("--steps 4")
    assert {path.name for path in zoo.run_dir.glob("jobs/2/*.py")} == {"train.py", "model.py", "data.py"}
    assert (zoo.run_dir / "jobs/1/model.py").read_bytes() == first
    assert (zoo.run_dir / "jobs/2/model.py").read_text().endswith("# edited\n")
    note = json.loads((zoo.run_dir / "jobs/2/flags.json").read_text())
    assert note == {"step": 2, "changed": {"--steps": {"from": 2, "to": 4}}}


def test_a_checkpoint_of_another_program_is_refused(zoo):
    (zoo.run_dir / "checkpoints").mkdir(parents=True)
    torch.save({"weight": torch.ones(1)}, zoo.run_dir / "checkpoints/step_100.pt")
    assert "step_100.pt is not a checkpoint of train.py" in zoo.refusal()
