"""Works out the micro-batch size and the number of steps, where the flags leave them open."""

import math
import sys
from fractions import Fraction
from typing import Protocol

from log_utils import Record
from plumbing.messages import fail, require, say
from plumbing.ranks import WORLD_SIZE

MOST_MICRO_BATCHES = 10**6  # in one step


class Sizes(Protocol):
    steps: int
    epochs: float
    batch_size: int
    micro_batch_size: int | None
    eval_only: bool


def fit_micro_batch_size(cfg: Sizes, may_shrink: bool) -> int:
    """So that no process stands idle."""
    require(cfg.batch_size >= WORLD_SIZE, f"{WORLD_SIZE} processes need a --batch-size of at least {WORLD_SIZE}")
    largest = (cfg.batch_size - 1) // (WORLD_SIZE - 1) if WORLD_SIZE > 1 else sys.maxsize
    share = min(math.ceil(cfg.batch_size / WORLD_SIZE), largest)
    size = cfg.micro_batch_size or share
    too_many = f"a step holds at most {MOST_MICRO_BATCHES:,} micro-batches; raise --micro-batch-size"
    require(cfg.batch_size <= size * MOST_MICRO_BATCHES, too_many)
    if size <= largest or cfg.eval_only:
        return size
    problem = f"--micro-batch-size {size} makes fewer micro-batches than the {WORLD_SIZE} processes"
    require(may_shrink, f"{problem}; use --micro-batch-size {share}")
    say(f"{problem}; it is now {share}, so the random draws differ from here on")
    return share


def count_steps(cfg: Sizes, length: int | None, saved: Record) -> int:
    if not cfg.epochs or cfg.eval_only:
        return cfg.steps
    if length is None:
        fail("--epochs needs the size of the training stream; give the stream a __len__, or use --steps")
    examples_left = Fraction(str(cfg.epochs)) * length - saved.get("batches", {}).get("examples", 0)
    steps = saved["step"] + max(0, math.ceil(examples_left / cfg.batch_size))
    say(f"--epochs {cfg.epochs:g} ends at step {steps}")
    return steps
