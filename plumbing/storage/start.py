"""Finds what a job starts from: the folder's newest checkpoint, the file of --init-from, or nothing."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import safetensors.torch
import torch
from torch import Tensor

from log_utils import Record, hide_secrets
from plumbing.messages import fail, require, say
from plumbing.models.frozen import first_weights_of
from plumbing.ranks import from_rank_zero
from plumbing.storage.older import migrate
from plumbing.storage.reading import FORMAT, list_checkpoints, read_newest

EXPECTED = "--init-from takes a run's folder, a checkpoint, a .safetensors file, or a state dict from torch.save"


class Origin(Protocol):
    init_from: str
    eval_only: bool


def find_start(launch: Origin, out_dir: Path) -> Record:
    """The checkpoint to go on from or to score. A new run gets step 0, and what it takes from --init-from."""
    can_resume = from_rank_zero(lambda: bool(list_checkpoints(out_dir / "checkpoints")))
    if can_resume and not (launch.eval_only and launch.init_from):
        saved = read_run(out_dir / "checkpoints")
        origin = saved["config"]["train"].get("init_from", "")
        is_its_origin = os.path.abspath(hide_secrets(launch.init_from or origin)) == os.path.abspath(origin)
        fix = "leave it out to resume, or choose another --out-dir"
        require(is_its_origin, f"the run in {out_dir} did not begin from --init-from {launch.init_from}; {fix}")
        return saved
    if not launch.init_from:
        require(not launch.eval_only, "--eval-only needs a checkpoint; give --out-dir or --init-from a run")
        return {"step": 0, "config": {}}

    source = Path(os.path.expanduser(launch.init_from))
    is_inside = source.resolve().is_relative_to(out_dir.resolve() / "checkpoints")
    require(launch.eval_only or not is_inside, f"a new run would replace {source}; choose another --out-dir")
    if source.is_file() and not is_checkpoint(source):
        return {"step": 0, "config": {}, "first_weights": {"ema": read_state_dict(source)}}
    saved = read_run(source if source.is_file() else source / "checkpoints")
    if launch.eval_only:
        return saved
    settings = saved["config"]["model"]
    weights = first_weights_of(saved) if saved.get("frozen") else {"ema": saved["ema"]}
    weights["settings"] = settings
    config = dict.fromkeys(saved["config"], settings)  # a field that the model shares follows the model
    secrets = [name for name in saved.get("given_secrets", []) if name in settings]
    return {"step": 0, "config": config, "given_secrets": secrets, "first_weights": weights}


def is_checkpoint(path: Path) -> bool:
    with suppress(Exception):
        return {"ema", "config", "info", "step"} <= torch.load(path, "cpu", weights_only=True, mmap=True).keys()
    return False


def read_run(source: Path) -> Record:
    """Like read_newest, in today's format, and with the weights that its run began from."""
    path, saved = read_newest(source)
    say(f"starting from {path}")
    version = saved.get("format", 0)
    require(version <= FORMAT, f"{path} has format {version}, but this train.py reads up to {FORMAT}; update it")
    require("config" in saved, f"{path} is not a checkpoint of train.py; move it, or choose another folder")
    if path.with_name("first_weights.pt").exists():
        _, saved["first_weights"] = read_newest(path.with_name("first_weights.pt"))
    if version < FORMAT:
        saved = migrate(saved, path)
    if saved["step"] == saved["config"]["train"]["steps"]:  # extending a finished run must not prune its result
        saved["kept"] = [*saved["kept"], saved["step"]]
    return saved


def read_state_dict(path: Path) -> Record:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        cause = " ".join(str(error).split()).partition(". ")[0]  # torch goes on to advise an unsafe load
        problem = f"{path} is damaged, or is more than tensors and plain values ({cause})"
        fail(f"{problem}; {EXPECTED}")
    if not isinstance(content, dict) or not any(isinstance(value, Tensor) for value in content.values()):
        fail(f"{path} holds no state dict at its top level; {EXPECTED}")
    return content
