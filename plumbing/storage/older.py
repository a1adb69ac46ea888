"""Brings a checkpoint of format 1, or one of train_minimal.py, to format 2. It changes no file."""

import hashlib
import json
import math
import zipfile
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from log_utils import Record

UNKNOWN_UNIT = 64  # for files that do not hold it: a scale that is too low grows back, and one too high skips steps


def migrate(saved: Record, path: Path) -> Record:
    """`path` is the checkpoint's."""
    settings = saved["config"]["train"]
    step = saved["step"]
    logged = logged_record(path.parents[1], step)
    if "script" in saved:
        saved["record"] = logged or {"step": step}  # it validated and logged before it saved
    elif "perf/eval_seconds" in logged and not is_unsettled(path.parents[1], step):
        saved["record"] = logged  # all that followed from that validation is in the checkpoint

    cuts = math.ceil(settings["batch_size"] / (settings["micro_batch_size"] or settings["batch_size"]))
    saved.setdefault("batches", {"examples": step * settings["batch_size"], "micro_batches": step * cuts, "stream": {}})
    every = settings.get("keep_every")
    saved["kept"] = [*saved.get("kept", []), *(range(every, step + 1, every) if every else [])]
    saved["bad_steps"] = {"in_a_row": 0} | saved.get("bad_steps", {}) | loss_scaling(saved)
    for part in [*saved.values(), *(each for others in saved.get("ranks", {}).values() for each in others)]:
        if isinstance(part, dict) and "param_groups" in part:
            move_built_with(part)
    if saved.get("origin"):
        settings["init_from"] = saved["origin"][-1]["given"]
        saved.setdefault("first_weights", first_weights(saved["origin"]))
    return saved


def logged_record(run_dir: Path, step: int) -> Record:
    found: Record = {}
    with suppress(OSError), (run_dir / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError, RecursionError, AttributeError):
                record = json.loads(line)
                if record.get("step") == step and not found:
                    found = record
    return found


def is_unsettled(run_dir: Path, step: int) -> bool:
    """That file named a step whose validation a kill had cut short."""
    marker = run_dir / "unsettled"
    return marker.is_file() and marker.read_bytes() == str(step).encode()


def loss_scaling(saved: Record) -> Record:
    """From a GradScaler's state. Format 1 also divided each weight by a unit, which is now part of the scale."""
    scaler = saved.get("scaler")
    if not scaler:
        return {}
    unit = saved.get("gradients", {}).get("unit") or UNKNOWN_UNIT
    if "script" in saved:
        unit = 1 / saved["config"]["train"]["batch_size"]  # it scaled the batch's sum, and not its mean
    return {"loss_scale": scaler["scale"] / unit, "since_overflow": scaler["_growth_tracker"]}


def move_built_with(optimizer: Record) -> None:
    """There are no names yet, so this once the state goes by position."""
    built_with = []
    for group in optimizer["param_groups"]:
        settings = dict(group.pop("built_with", group))
        built_with.append({"settings": settings} | ({"class": settings.pop("class")} if "class" in settings else {}))
    optimizer["built_with"] = built_with


def first_weights(origin: list[Record]) -> Record:
    """Format 1 named the files of --init-from, and kept no copy. Without them, a run has what its checkpoint holds."""
    weights: Record = {}
    file: Record = {}
    for entry in origin:
        places = [Path(entry["path"]), Path(entry["given"])]
        path = next((place for place in places if place.is_file() and digest_of(place) == entry["digest"]), None)
        if not path:
            return {}
        if path.suffix == ".safetensors":
            file = safetensors.torch.load_file(path)
        else:
            file = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        weights |= file["ema"] if "config" in file else file
    if "config" not in file:
        return {"ema": weights}
    digests = file.get("frozen", {}).get("model", {})
    frozen = {key: digests[key] for key in digests.keys() - weights.keys()}
    return {"ema": weights, "frozen": frozen, "settings": file["config"]["model"]}


def digest_of(path: Path) -> str:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return hashlib.sha256(repr([member.CRC for member in archive.infolist()]).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
