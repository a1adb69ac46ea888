"""A copy of the template to run a benchmark in. It does not import torch, so that the referee stays small."""

import compileall
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@contextmanager
def template_with(model_folder, data_folder=None, parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        folder = Path(scratch)
        own = [model_folder / "model.py", (data_folder or model_folder) / "data.py", HERE / "contenders.py"]
        for path in [*own, *(ROOT / name for name in ("train.py", "train_minimal.py", "log_utils.py"))]:
            shutil.copy(path, folder)
        for name in ("plumbing", "log_relay"):
            shutil.copytree(ROOT / name, folder / name)
        compileall.compile_dir(folder, quiet=2)  # as after any first run
        yield folder


def torchrun(processes):
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]


def environment(**more):
    return os.environ | QUIET | more
