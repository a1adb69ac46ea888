"""examples/slurm.sh on a private cluster of two nodes, all on loopback. Opt in with `-m slurm`, as root."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import BASE, QUIET, ROOT, assert_same_run, free_port

pytestmark = pytest.mark.slurm

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool_%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=2
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=low Nodes=one,two Default=YES PriorityTier=1 GraceTime=40
PartitionName=high Nodes=one,two PriorityTier=2
"""


@pytest.fixture
def slurm(fork):
    with tempfile.TemporaryDirectory() as home:  # a short path, for the sockets' sake
        ports = [free_port() for _ in range(3)]
        Path(home, "slurm.conf").write_text(CONFIG.format(home=home, host=socket.gethostname(), ports=ports))
        Path(home, "key").write_bytes(os.urandom(128))
        conf = {"SLURM_CONF": f"{home}/slurm.conf"}
        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed", "log")]
        munge = fork.spawn("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        munge.wait_until(Path(home, "munge.socket").exists)
        controller = fork.spawn("slurmctld", "-D", **conf)
        for node in ("one", "two"):
            fork.spawn("slurmd", "-D", "-N", node, **conf)
        env = os.environ | QUIET | conf | {"HEAD_NODE": "127.0.0.1", "PROCESSES_PER_NODE": "1"}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

        def run(*command):
            return subprocess.run(command, cwd=fork.folder, env=env, capture_output=True, text=True).stdout.strip()

        run.wait_until = controller.wait_until
        run.wait_until(lambda: run("sinfo", "-h", "-p", "low", "-o", "%t %D") == "idle 2")
        yield run
        run("scancel", "--user=root")
        run.wait_until(lambda: not run("squeue", "-h"))


def test_it_saves_and_comes_back_after_the_time_limit_and_after_preemption(fork, slurm, unbroken):
    shutil.copy(ROOT / "examples/slurm.sh", fork.folder)
    # Steps are slow for as long as this file exists, so that the job meets its limit.
    (slow := fork.folder / "slow").touch()
    fork.edit(
        "model.py",
        "def after_step(optimizer, *_):",
        "def after_step(optimizer, *_):\n    time.sleep(0.1 * Path('slow').exists())",
    )
    flags = "--steps 1200 --log-every 1 --eval-every 0 --save-every 0"
    job = slurm("sbatch", "--parsable", "--time=4", "--output=log", "slurm.sh", *f"{BASE} {flags}".split())

    def log():
        return (fork.folder / "log").read_text() if (fork.folder / "log").exists() else ""

    slurm.wait_until(lambda: log().count("stopped by SIGTERM") == 1)
    slurm.wait_until(lambda: "starting from" in log() and fork.records()[-1]["step"] > fork.saved_steps()[-1])
    slurm("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    slurm.wait_until(lambda: log().count("stopped by SIGTERM") == 2)
    slow.unlink()
    slurm.wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job))
    assert "DUE TO PREEMPTION" in log() and "DUE TO TIME LIMIT" not in log()
    assert not (fork.run_dir / "metrics.abandoned.jsonl").exists()
    assert_same_run(fork, unbroken(flags, 2), 1200)
