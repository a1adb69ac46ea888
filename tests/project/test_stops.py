"""A closed terminal, and a clean stop by one rank."""

import json
import os
import signal
import sys

import pytest

from harness import BASE, pid_in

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
    assert "at step 30, the run is finished" in job.finish()


@pytest.mark.parametrize("step", [3, 4])  # 4 is saved and validated before the request
def test_one_rank_alone_stops_the_run_cleanly(zoo, step):
    line = "        accum_log(log, metrics)\n\n" if step == 3 else 'lowest="val/loss")\n'
    zoo.edit("train.py", line, f'{line.rstrip()}; RANK == 1 and step == {step} and stop.request("enough")\n')
    assert f"at step {step}, the run has stopped itself (enough)" in zoo.train("--log-every 0", 2)
    assert zoo.saved_steps() == [2, step] and zoo.records()[-1]["step"] == step
    assert f"at step {step}, the run has stopped itself (enough)" in zoo.train()
    (zoo.run_dir / "stopped.json").unlink()
    assert "at step 8, the run is finished" in zoo.train("", 2)
