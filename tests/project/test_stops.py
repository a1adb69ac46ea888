"""A closed terminal, a clean stop by one rank, and launches that are not what they seem."""

import json
import os
import signal
import sys

import pytest
import torch

from harness import BASE, pid_in
from plumbing.job import devices, processes
from plumbing.job.scope import Scope

IN_A_TERMINAL = """
import os, pty, sys, time
pid, terminal = pty.fork()
if not pid:
    os.execvp(sys.argv[1], sys.argv[1:])
while not os.path.exists("waiting"):
    time.sleep(0.01)
os.close(terminal)
time.sleep(0.5)
os.unlink("waiting")
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_a_closed_terminal_saves_and_stops(fork):
    command = [sys.executable, "train.py", *BASE.split(), "--workers=1"]
    fork.spawn(sys.executable, "-c", IN_A_TERMINAL, *command, FAULT="wait:7:0").finish(128 + signal.SIGHUP)
    assert fork.saved_steps() == [5, 7] and fork.records()[-1]["step"] == 7
    assert json.loads((fork.run_dir / "job.json").read_text())["exit_code"] == 128 + signal.SIGHUP


def test_nohup_goes_on(fork):
    job = fork.spawn("nohup", sys.executable, "train.py", *BASE.split(), FAULT="wait:7:0")
    os.kill(pid_in(job, fork.folder / "waiting"), signal.SIGHUP)
    (fork.folder / "waiting").unlink()
    assert "finished at step 30" in job.finish()


def test_one_rank_alone_stops_the_run_cleanly(zoo):
    stop = """            if run.rank == 1 and step == 3:
                plumbing.stop_run("enough")
"""
    zoo.edit("train.py", "            scaler.update()\n", f"            scaler.update()\n{stop}")
    assert "the run has stopped itself (enough) at step 3" in zoo.train("--log-every 0", 2)
    assert zoo.saved_steps() == [2, 3] and zoo.records()[-1]["step"] == 3
    assert "no step was taken" in zoo.train()
    (zoo.run_dir / "stopped.json").unlink()
    assert "finished at step 8" in zoo.train()


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, True),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),  # a batch script, with no srun
        ({"SLURM_STEP_NUM_TASKS": "4", "RANK": "0"}, False),  # torchrun
    ],
)
def test_tasks_that_are_separate_runs_are_told_the_torchrun_line(monkeypatch, capsys, variables, warns):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(Scope, "current", Scope())  # which says each thing once
    processes.join_processes(torch.device("cpu"), 1)
    assert ("torchrun --nproc-per-node 4" in capsys.readouterr().out) == warns


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, capsys, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.pick_device("auto").type == "cpu"
    assert "warning: this machine has a GPU that torch cannot use" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="CUDA"):
        devices.pick_device("cuda")
