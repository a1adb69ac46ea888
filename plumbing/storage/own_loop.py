"""Checkpoints for a loop of your own, which has no use for train.py's settings."""

from collections.abc import Callable
from pathlib import Path

from log_utils import Folder, Record, rewind_log
from plumbing.ranks import from_rank_zero
from plumbing.storage.checkpoints import Checkpoints
from plumbing.storage.reading import list_checkpoints, read_newest
from plumbing.storage.state import State
from plumbing.storage.writer import Writer


def resume(run_dir: Folder, state: Record, keep: int = 3) -> tuple[int, Callable[[int], None]]:
    """Loads the newest whole checkpoint into `state`, and cuts metrics.jsonl back to its step. A collective.

    Returns that step, or 0, and save(step), another collective. Log a step before you save it.
    """
    checkpoints = Checkpoints(Path(run_dir), State(state, header={}), Writer(background=False), keep)
    if from_rank_zero(lambda: list_checkpoints(checkpoints.folder)):
        _, saved = read_newest(checkpoints.folder)
        checkpoints.restore(saved)
    checkpoints.roll_back()
    first_step = checkpoints.record["step"]
    from_rank_zero(lambda: rewind_log(run_dir, first_step))

    def save(step: int) -> None:
        checkpoints.save({"step": step})
        checkpoints.wait()

    return first_step, save
