"""The differences between two runs' logs and checkpoints."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

CLOCKS = r"(^|[/_])(perf|time|seconds?|sec|ms|memory)($|[/_])"
NOTHING = "$^"  # a pattern that matches no key


class Gap(NamedTuple):
    step: int
    size: float  # relative
    text: str


def checkpoints(run: Path) -> dict[int, Path]:
    return {int(path.stem.removeprefix("step_")): path for path in sorted(run.glob("checkpoints/step_*.pt"))}


def load(path: Path) -> dict[str, Any]:
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def weights(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of the model, the EMA, and any other module in the state."""
    parts = {name: part for name, part in load(path).items() if isinstance(part, dict)}
    found = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.items()}
    return {key: value for key, value in found.items() if torch.is_tensor(value) and value.layout == torch.strided}


def distance(one: torch.Tensor, other: torch.Tensor) -> float:
    if one.shape != other.shape:
        return math.inf
    difference = one.to(torch.cdouble) - other.to(torch.cdouble)
    return float(difference.abs().nan_to_num().norm())  # a mask's -inf is no difference


def logged_gaps(one: Path, other: Path, skip: str = NOTHING) -> list[Gap]:
    """The differences in the numbers that both runs logged, with the losses first."""
    logs = [map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines()) for run in (one, other)]
    ours, theirs = ({(row["step"], key): value for row in log for key, value in row.items()} for log in logs)
    gaps = []
    for (step, key), a in sorted(ours.items(), key=lambda item: "loss" not in item[0][1]):
        b = theirs.get((step, key), a)
        if a != b and {type(a), type(b)} <= {int, float} and not re.search(f"{CLOCKS}|{skip}", key):
            least = 0.01 if key.endswith(("loss", "grad_norm", "lr")) else 1  # an accuracy near 0 jumps
            text = f"{key} is {a:.9g} against {b:.9g}, off by {abs(a - b):.1e}"
            gaps.append(Gap(step, abs(a - b) / max(abs(a), abs(b), least), text))
    return gaps


def saved_gaps(one: Path, other: Path, skip: str = NOTHING) -> list[Gap]:
    """Likewise for the checkpoints' tensors, relative to how far the first run's have moved."""
    ours, theirs = ({step: weights(path) for step, path in checkpoints(run).items()} for run in (one, other))
    first, last = ours[min(ours)], ours[max(ours)]
    keys = [key for key in first if key in last and not re.search(skip, key)]
    moved = math.hypot(*(distance(first[key], last[key]) for key in keys if first[key].shape == last[key].shape))
    gaps = []
    for step in ours.keys() & theirs.keys():
        for key in filter(theirs[step].__contains__, keys):
            gap = distance(ours[step][key], theirs[step][key])
            gaps.append(Gap(step, gap / max(moved, 1e-5), f"{key} is off by {gap:.1e}"))
    return [gap for gap in gaps if gap.size]


def earliest(gaps: list[Gap]) -> str:
    first = min(gaps, key=lambda gap: gap.step, default=None)
    return f"at step {first.step}, {first.text}" if first else ""
