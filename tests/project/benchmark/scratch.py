"""What the benchmarks share. It does not import torch, so that the process that measures stays small."""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]


def parser_for(docstring):
    parser = argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", type=Path, help="a checkout of another version, to measure beside this one")
    return parser


@contextmanager
def copies_with(task, release):
    """Yields a folder for each contender, by name. All have the model.py and data.py of the folder `task`."""
    checkouts = {"bare": ROOT, "train.py": ROOT} | ({"release": release} if release else {})
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in checkouts}
        for name, checkout in checkouts.items():
            for package in ("plumbing", "log_relay"):
                shutil.copytree(checkout / package, folders[name] / package)
            for path in (checkout / "train.py", checkout / "log_utils.py", HERE / "contenders.py", *files_of(task)):
                shutil.copyfile(path, folders[name] / path.name)
        compileall.compile_dir(scratch, quiet=2)  # as after any first run
        yield folders


def files_of(task):
    return [path for path in (task / "model.py", task / "data.py", task / "bare.py") if path.exists()]


def start(folder, command, processes=1, **env):
    """Starts Python on one thread for each process, with its output in the folder's file `output`."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    words = [sys.executable, *(torchrun if processes > 1 else []), *command.split()]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | env
    with (folder / "output").open("w") as output:
        return subprocess.Popen(words, cwd=folder, env=env, stdout=output, stderr=output)


def run(folder, command, processes=1):
    """Runs it in the place of any earlier run. Returns its output, and the peak MiB of its largest process."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    job = start(folder, command, processes)
    _, job.returncode, usage = os.wait4(job.pid, 0)  # this covers torchrun's children
    output = (folder / "output").read_text()
    if job.returncode:
        sys.exit(output)
    return output, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def in_turn(names, number):
    """Each round begins with another contender."""
    names = list(names)
    return names[number % len(names) :] + names[: number % len(names)]
