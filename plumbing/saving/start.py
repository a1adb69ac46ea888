"""What a job starts from: its run's newest whole checkpoint, or the weights that --init-from names."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from log_relay.files import LOCK_FILE
from log_utils import Record
from plumbing.job.console import briefly, fail, fail_together, say
from plumbing.job.folder import expand, read_json
from plumbing.job.ranks import RANK, from_rank_zero
from plumbing.saving.files import checksums, is_whole, list_checkpoints, read_checkpoint

MOVED_FILE = "init_from.json"  # until the first save: where the file went that --init-from names


def load_starting_point(out_dir: Path, launch: Any) -> Record:
    """The checkpoint to resume; else the weights and model settings of --init-from, without a step; else nothing."""
    if not from_rank_zero(lambda: bool(list_checkpoints(out_dir))):
        if launch.eval_only and not launch.init_from:
            fail("--eval-only needs a checkpoint; give --out-dir or --init-from a run")
        return start_from(launch.init_from, out_dir) if launch.init_from else {}
    path = newest_whole(out_dir)
    saved: Record = read_checkpoint(path) | {"path": path}
    older_flag = saved.get("config", {}).get("train", {}).get("init_from")  # all that an older file says of its origin
    saved.setdefault("origin", [{"given": older_flag, "path": "", "digest": None}] if older_flag else [])
    if launch.init_from and not began_with(saved["origin"], launch):
        if launch.eval_only:
            return start_from(launch.init_from, out_dir) | {"config": saved["config"]}
        say(f"--init-from {launch.init_from} is not what this run began with, and a resume passes over it")
    say(f"resuming from {path}")
    return saved


def refuse_other_script(out_dir: Path) -> None:
    """Before anything is written there."""
    newest = next(iter(list_checkpoints(out_dir).values()), None)
    if newest and not (out_dir / LOCK_FILE).exists() and is_whole(newest) and "format" not in read_checkpoint(newest):
        fail(f"{out_dir} is a run of train_minimal.py; give another --out-dir, and --init-from {out_dir}")


def newest_whole(source: Path) -> Path:
    paths = [source] if source.is_file() else list_checkpoints(source).values()
    path = from_rank_zero(lambda: next(filter(is_whole, paths), None))
    if not path:
        fail(f"found no checkpoint that loads in {source}; restore one, or name another folder")
    is_same = from_rank_zero(lambda: digest_of(path)) == digest_of(path)
    problem = f"rank {RANK} does not see the same checkpoint {path} as rank 0; share the folder, or copy the file"
    fail_together("" if is_same else problem)
    return path


def digest_of(path: Path) -> str:
    """Empty if there is no such file."""
    if not path.is_file():
        return ""
    if zipfile.is_zipfile(path):
        return hashlib.sha256(repr(checksums(path)).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_weights(path: Path) -> Record:
    """A checkpoint of ours, or a plain state dict under the same key, "ema"."""
    expected = "--init-from takes a run's folder, a checkpoint, a .safetensors file, or a state dict from torch.save"
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        cause = briefly(error).partition(". ")[0]  # torch goes on to advise an unsafe load
        fail(f"{path} is damaged, or is more than tensors and plain values ({cause}); {expected}")
    if isinstance(content, dict) and "ema" in content and content.keys() & {"format", "script"}:
        return content | {"path": path}
    if not isinstance(content, dict) or not any(isinstance(value, torch.Tensor) for value in content.values()):
        fail(f"{path} holds no state dict at its top level; {expected}")
    return {"ema": content, "path": path}


def start_from(given: str, out_dir: Path) -> Record:
    """Under "origin" are the files that the first weights come from: several, if the last lacks the frozen ones."""
    moved = from_rank_zero(lambda: read_json(out_dir / MOVED_FILE))
    source = expand(given, "--init-from")
    if moved.get("from") == str(source.resolve()) and Path(moved["to"]).exists():
        source = Path(moved["to"])
    file = read_weights(source) if source.is_file() else None
    if file is None or "config" in file:
        file = read_weights(newest_whole(source))
    path = file["path"]
    say(f"starting from {path}" if "config" in file else f"starting from the state dict {path}, with the flags' model")
    origin = file.get("origin", []) if file.get("frozen") else []
    origin = [*origin, {"given": given, "path": str(path.resolve()), "digest": digest_of(path)}]
    settings = file.get("config", {"model": {}, "data": {}})
    return {
        "model": file["ema"],
        "ema": file["ema"],
        "config": dict.fromkeys(["model", "data"], settings["model"]),  # a field that both have follows the model
        "path": path,
        "origin": origin,
        "file_step": file.get("step", 0),
        "file_data": settings["data"],
    }


def began_with(origin: list[Record], launch: Any) -> bool:
    """By the file's content, or else by the flag's text. Under the same name there may be another file to score."""
    if not origin:
        return False
    digest = digest_of(expand(launch.init_from, "--init-from"))
    if digest == origin[-1]["digest"]:
        return True
    is_replaced = digest and origin[-1]["digest"]
    return origin[-1]["given"] == launch.init_from and not (launch.eval_only and is_replaced)


def read_origin(origin: list[Record], given: str) -> list[Record]:
    """The files that are still as they were. One that has moved is found by `given`, and its entry is mended."""
    files = []
    for entry in [entry for entry in origin if entry["digest"]]:
        places = [Path(entry["path"]), *([expand(given, "--init-from")] if given else [])]
        path = next((place for place in places if digest_of(place) == entry["digest"]), None)
        if path:
            entry["path"] = str(path.resolve())
            files.append(read_weights(path))
        else:
            say(f"{entry['path']}, which this run began with, is gone or changed; only `state` has its weights")
    return files
