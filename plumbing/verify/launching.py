"""Runs a command on one process or several, and leaves none behind."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial


class Crash(Exception):
    """A run has failed. The text is the end of its output."""


def run_processes(command: list[str], processes: int) -> None:
    """It leaves no rank or loader worker behind. The script's own --timeout ends a hang."""
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 4))}  # alike in all runs, or they round apart
    env = threads | dict(os.environ) | {"WANDB_MODE": "disabled", "NVIDIA_TF32_OVERRIDE": "0"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start = partial(subprocess.Popen, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
        ranks = [start(command, env=env | variables) for variables in rank_variables(processes)]
        try:
            codes = [rank.poll() for rank in ranks]
            while None in codes and not any(codes):
                time.sleep(0.05)
                codes = [rank.poll() for rank in ranks]
        finally:
            for rank in ranks:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(rank.pid, signal.SIGKILL)
                rank.wait()
        if any(codes):
            output.seek(0)
            raise Crash("    ".join(["the run ends with an error:\n", *output.readlines()[-20:]]).rstrip())


def rank_variables(processes: int) -> list[dict[str, str]]:
    """What torchrun would set. It would cost one more import of torch."""
    if processes == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
