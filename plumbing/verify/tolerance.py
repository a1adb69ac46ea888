"""How far two runs may differ, by rounding and by the fork's own noise."""

from collections.abc import Callable
from pathlib import Path

import torch

from plumbing.verify.gaps import NOTHING, Gap, checkpoints, earliest, load, logged_gaps, saved_gaps, weights
from plumbing.verify.runs import CannotTell, Runs

ROUNDING = 1e-4  # relative, for each step in float32
ADAM_ROUNDING = 0.2  # of the weights' movement: Adam makes whole steps out of gradients that are only rounding
NOISE_MARGIN = 10


def rounding(runs: Runs, run: Path) -> float:
    path = min(checkpoints(run).values())
    amp = load(path)["config"]["train"]["amp"]
    is_mixed = amp.endswith("16") or (amp == "auto" and runs.cfg.device != "cpu")
    has_halves = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights(path).values())
    return ROUNDING * (300 if is_mixed or has_halves else 1)


def noise(runs: Runs, gaps: Callable[[Path, Path], list[Gap]]) -> float:
    """How far runs may differ, given how far two identical ones do."""
    return NOISE_MARGIN * max((gap.size for gap in gaps(runs.base, runs.again)), default=0)


def unless_noisy(runs: Runs, gaps: list[Gap]) -> str:
    if not gaps and noise(runs, logged_gaps) > 0.1:
        raise CannotTell("two identical runs differ too much; mend that first")
    return earliest(gaps)


def compare(runs: Runs, one: Path, other: Path, skip: str = NOTHING, rounds: bool = False) -> str:
    def beyond(in_logs: float, in_weights: float) -> list[Gap]:
        per_step = 0.0
        if rounds or in_logs or in_weights:  # one pair of runs may show less noise than the next
            per_step = rounding(runs, one)
            in_weights += ADAM_ROUNDING
        gaps = [gap for gap in logged_gaps(one, other, skip) if gap.size > in_logs + per_step * gap.step]
        return gaps + [gap for gap in saved_gaps(one, other, skip) if gap.size > in_weights]

    if not beyond(0, 0):
        return ""
    return unless_noisy(runs, beyond(noise(runs, logged_gaps), noise(runs, saved_gaps)))
