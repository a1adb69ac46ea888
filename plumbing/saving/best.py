"""best.pt, as files: it is the best of the steps that stand, by the metric in use."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path

from log_utils import METRICS_FILE, Record
from plumbing.job.console import say
from plumbing.job.folder import set_aside
from plumbing.saving.files import checkpoint_path, is_whole, read_checkpoint, write_file

BEST = "checkpoints/best.pt"
PREVIOUS = "checkpoints/best_previous.pt"  # the best up to the newest checkpoint, while best.pt is of a later step


def keep_previous(out_dir: Path) -> None:
    (out_dir / PREVIOUS).unlink(missing_ok=True)
    with suppress(OSError):  # some mounts have no hard links
        os.link(out_dir / BEST, out_dir / PREVIOUS)


def metric_of(record: Record, score: float) -> set[tuple[str, int]]:
    """The keys that the score may be the value of, each with its sign."""
    numbers = {key: value for key, value in record.items() if isinstance(value, float)}
    return {(key, sign) for key, value in numbers.items() for sign in (1, -1) if sign * value == score}


def read_rival(out_dir: Path, record: Record, score: float) -> tuple[float, int]:
    """The score and step of best.pt. One of another metric is set aside."""
    if not ((out_dir / BEST).exists() and is_whole(out_dir / BEST)):
        return math.inf, 0
    best = read_checkpoint(out_dir / BEST)
    then, now = metric_of(best["record"], best["score"]), metric_of(record, score)
    if math.isfinite(score) and (then or now) and not then & now:
        aside = set_aside(out_dir / BEST, ".abandoned")
        say(f"best.pt of step {best['step']} was chosen by another metric, so it is now {aside}")
        return math.inf, 0
    return best["score"], best["step"]


def roll_back(out_dir: Path, step: int) -> None:
    """Sets aside what is of a later step, and brings back the best before it. The log must be rolled back already."""
    abandoned = None
    for name in (BEST, PREVIOUS):
        path = out_dir / name
        content = {}
        with suppress(Exception):  # missing, or damaged, which read_rival will say
            content = read_checkpoint(path)
        if path.exists() and (step == 0 or content.get("step", 0) > step):
            abandoned = abandoned or content
            aside = set_aside(path, ".abandoned")
            say(f"{path.name} is of step {content.get('step', '?')}, and the run is back at {step}; it is now {aside}")
    if (out_dir / BEST).exists():
        return
    if (out_dir / PREVIOUS).exists():
        (out_dir / PREVIOUS).replace(out_dir / BEST)
    elif abandoned and step:
        rebuild(out_dir, metric_of(abandoned["record"], abandoned["score"]))


def rebuild(out_dir: Path, metric: set[tuple[str, int]]) -> None:
    """From the log's best step, if that has a checkpoint."""
    key, sign = min(metric, default=("", 1))
    scored = []
    with (out_dir / METRICS_FILE).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                scored.append((sign * float(record[key]), record))
    if not scored:
        return
    score, record = min(scored, key=lambda pair: pair[0])
    path = checkpoint_path(out_dir, record["step"])
    if path.exists() and is_whole(path):
        write_file(out_dir / BEST, read_checkpoint(path) | {"score": score, "record": record})
    else:
        say(f"the weights of the best step before that, {record['step']}, are gone, so best.pt starts afresh")
