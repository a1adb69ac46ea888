"""What a month on a cluster brings: full disks, suspensions, hangs, and signals at the worst moments."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from harness import BASE, PATIENCE, assert_same_run, copy_run, pid_in, recipes, wait_until_gone


def test_reduce_log_in_a_sink_is_refused_and_the_step_is_saved(zoo):
    zoo.edit("train.py", "*trackers, to_console)", "*trackers, to_console, reduce_log)")
    output = zoo.train("", 2, code=1)
    assert "only rank 0 runs a sink" in output and "cannot reach" not in output
    assert zoo.saved_steps() == [1]


FULL_DISK = """
def open_if_there_is_room(path, mode="r", *arguments, open=Path.open, **options):
    files = [*Path("run/checkpoints").glob("step_*")]
    if "w" in mode and (len(files) >= 3 or any(file.stem.endswith("99.pt") for file in files)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return open(path, mode, *arguments, **options)

Path.open = open_if_there_is_room
"""


def test_a_smaller_keep_makes_room_on_a_disk_with_no_byte_free(fork, unbroken):
    copy_run(unbroken(), fork)
    (fork.run_dir / "checkpoints/step_00000099.pt.partial").write_bytes(b"half a checkpoint")
    fork.append("model.py", FULL_DISK)
    assert "at step 31, the run is finished" in fork.train("--keep 1 --steps 31")
    assert fork.saved_steps() == [30, 31]


SIGNAL_WHILE_FORKING = """
import multiprocessing.process, signal, threading, time
bystander = threading.Thread(target=time.sleep, args=[1000], daemon=True)
bystander.start()
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 1000  # turns a slow exit into a hang

def start(process, start=multiprocessing.process.BaseProcess.start):
    start(process)
    if Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text():  # so these are validation's
        signal.pthread_kill(bystander.ident, signal.SIGTERM)  # the kernel may pick any thread
        time.sleep(0.2)

multiprocessing.process.BaseProcess.start = start
"""
A_VALIDATION_STREAM = """
def build_datasets(config):
    stream = type("Stream", (), {"__iter__": lambda _: map(point, range(9))})
    return Points(0, 12, config), stream(), {}
"""


@pytest.mark.parametrize("data", ["", A_VALIDATION_STREAM], ids=["indexed", "streamed"])
def test_a_signal_while_workers_are_forked_saves_and_ends_them(zoo, data):
    zoo.append("data.py", SIGNAL_WHILE_FORKING + data)
    assert "at step 4, stopped by SIGTERM" in zoo.train("--workers 2 --save-every 0", code=128 + signal.SIGTERM)
    assert zoo.saved_steps() == [4]


@pytest.mark.parametrize(("processes", "target"), [(0, "the loop"), (0, "all"), (2, "all")])
def test_a_suspended_job_goes_on(fork, unbroken, processes, target):
    """On two processes, one of them waits in a collective meanwhile."""
    fork.edit("plumbing/job/processes.py", "timeout + 30", "timeout + 4")
    job = fork.start("--timeout 3", processes, FAULT="wait:7:0")
    loop = psutil.Process(pid_in(job, fork.folder / "waiting"))
    family = job.family() if target == "all" else [loop]
    for member in family:
        member.suspend()
    time.sleep(8)
    (fork.folder / "waiting").unlink()
    for member in family:
        member.resume()
    job.finish()
    assert_same_run(fork, unbroken("", processes))


def test_a_hang_that_holds_the_gil_ends_the_job_with_its_stack(fork):
    fork.edit("model.py", "time.sleep(1000)", '__import__("ctypes").PyDLL(None).sleep(1000)')
    output = fork.train("--timeout 3", FAULT="hang:7:0", code=None)
    assert "no progress for --timeout 3 seconds" in output and "in misbehave" in output


def test_a_hang_ends_the_first_process_of_a_container(fork):
    contained = ["unshare", "-Urpf", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"], capture_output=True).returncode:
        pytest.skip("needs namespaces")
    job = fork.spawn(*contained, sys.executable, "train.py", *BASE.split(), "--timeout=3", FAULT="hang:7:0")
    assert "in misbehave" in job.finish(signal.SIGVTALRM)


def test_each_step_starts_the_timeout_anew(zoo):
    zoo.edit(
        "model.py", "        errors = ", '        __import__("time").sleep(0.7 * self.training)\n        errors = '
    )
    assert "the run is finished" in zoo.train("--timeout 3 --micro-batch-size 12 --log-every 0 --save-every 0")


def test_a_resume_names_the_files_that_have_changed(zoo):
    zoo.train("--steps 2")
    zoo.edit("model.py", "nn.Tanh()", "nn.ReLU()")
    changes = [line for line in zoo.train("--steps 4").splitlines() if "has changed" in line]
    assert changes == ["model.py has changed since the last job, whose copy is run/jobs/1/model.py"]
    assert "has changed" not in zoo.train()


def test_fp16_skips_the_same_steps_on_any_number_of_processes(fork):
    flags = "--amp fp16 --loss-gain 30 --batch-size 12 --micro-batch-size 4 --lr 0.01 --log-every 1 --keep 6"
    fork.train(flags)
    whole = fork.go_back_to(5)
    fork.train(flags, 3)
    fork.train(f"{flags} --out-dir three", 3)
    skipped = [record["skipped_steps"] for record in whole.records()]
    assert 0 < sum(skipped) < 10
    for run in ("run", "three"):
        assert [record["skipped_steps"] for record in fork.records(run)] == skipped
        assert fork.checkpoint(30, run)["bad_steps"] == whole.checkpoint()["bad_steps"]
        torch.testing.assert_close(fork.checkpoint(30, run)["model"], whole.checkpoint()["model"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("blow", ["SIGTERM", "SIGKILL"])
def test_an_early_stop_outlasts_a_signal_or_a_kill_at_that_step(zoo, blow):
    zoo.apply(recipes()["Early stopping"])
    strike = f'step == 8 and "STRIKE" in os.environ and os.kill(os.getpid(), {int(signal.Signals[blow])})'
    if blow == "SIGTERM":
        zoo.edit("train.py", "        folder.check_lock()\n", f"        folder.check_lock(); {strike}\n")
    else:
        zoo.edit(
            "train.py", "            checkpoints.save(record)\n", f"            checkpoints.save(record); {strike}\n"
        )
    flags = "--steps 100 --eval-every 2 --save-every 3 --lr 0 --background-saves false"
    zoo.train(flags, STRIKE="", code=None)
    assert "at step 8, the run has stopped itself" in zoo.train(flags)
    assert zoo.records()[-1]["step"] == 8


SLOW_IMPORT = """
Path("importing").write_text(str(os.getpid()))
while Path("importing").exists():
    time.sleep(0.01)
"""


def test_a_rank_whose_launcher_died_while_it_was_importing_does_not_train(zoo):
    zoo.append("data.py", SLOW_IMPORT)
    job = zoo.start("--steps 1000000", 1)
    rank = psutil.Process(pid_in(job, zoo.folder / "importing"))
    try:
        job.process.kill()
        job.process.wait(PATIENCE)
        (zoo.folder / "importing").unlink()
        wait_until_gone([rank])
    finally:
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    assert "torchrun has ended" in job.output and not zoo.run_dir.exists()


@pytest.mark.parametrize("ending", ["an error", "a signal"])
def test_without_the_relay_wandb_learns_how_a_job_ended(zoo, wandb_server, ending):
    shutil.rmtree(zoo.folder / "log_relay")
    line, code = ("1 / 0", 1) if ending == "an error" else ("os.kill(os.getpid(), 15)", 143)
    zoo.append("model.py", f"def save_sample(model, batch, stem):\n    {line}")
    zoo.train("--trackers wandb", code=code, **wandb_server.env)
    assert wandb_server.exit_codes == [code]


def test_a_metrics_key_reaches_the_terminal_as_text(zoo):
    zoo.edit("model.py", '"items":', r'"a\x1b[2Jb": 1, "c\x1b[2J": Collect(lambda _: 1 / 0, guess), "items":')
    output = zoo.train()
    assert "\x1b" not in output and r"train/a\x1b[2Jb 1" in output and r"train/c\x1b[2J is left out" in output
    assert zoo.records()[-1]["val/a\x1b[2Jb"] == 1


def test_a_sink_in_the_middle_of_a_chain_does_not_empty_the_log(zoo):
    zoo.edit("train.py", "make_log_fn(jsonl_sink(folder.path),", "make_log_fn(compose(print, jsonl_sink(folder.path)),")
    assert "TypeError" in zoo.train(code=1) and not zoo.records()
