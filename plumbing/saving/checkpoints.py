"""Saves and restores a run. Every rank calls each method, and rank 0 writes, beside training."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

import log_utils
from log_utils import Record, exclude, include
from plumbing.job.console import fail, say
from plumbing.job.flags import LAUNCH_SETTINGS, flag_name
from plumbing.job.folder import STOP_FILE, announce, reason_for_stop, rewind_log, set_aside_later_files, write_json
from plumbing.job.ranks import RANK, WORLD_SIZE, from_rank_zero, on_any_rank
from plumbing.job.watchdog import stop_run
from plumbing.run import Run
from plumbing.saving.files import (
    check_loadable,
    checkpoint_path,
    is_whole,
    list_checkpoints,
    prune,
    read_checkpoint,
)
from plumbing.saving.state import State
from plumbing.saving.writer import HostCopy
from plumbing.step.optimizers import follows_the_step

# Names a saved step until all that follows from its evaluation is on disk too. A resume then evaluates it again.
UNSETTLED_FILE = "unsettled"


def refuse_misfit(name: str, error: Exception, now: Record, then: Record) -> NoReturn:
    now, then = (config["data"] | config["model"] for config in (now, then))
    changed = " ".join(f"{flag_name(key)} {then[key]}" for key in then if now.get(key) != then[key])
    cause = " ".join(str(error).split())[:300]
    fail(f"the checkpoint's {name} does not fit: {cause}\nGo back to {changed or 'its code and data'}.")


class Checkpointer:
    def __init__(self, run: Run, state: Record) -> None:
        self.run, self.cfg, self.state = run, run.cfg, State(state)
        self.host_copy = HostCopy()
        self.content: Record = {}  # the state at content_step
        self.content_step = self.saved_step = -1
        self.saved_signature = 0
        self.kept: set[int] = set()  # for good, by an earlier --keep-every
        self.best_score: float | None = None  # None: best.pt has not been read yet
        self.before_first_save: Callable[[], None] = lambda: None
        self.start: Record = {"step": 0, "record": {}, "settled": False}  # of the checkpoint that the job starts from
        self.best_step = 0  # known after save_if_best
        self.saved_at = from_rank_zero(time.time)  # the "time" of the last saved record, or the job's start

    # Starting

    def restore(self) -> int:
        """Fills the state from the checkpoint that the run starts from, if any. Returns its step."""
        saved, self.run.saved = self.run.saved, {}  # it maps a file that will be pruned
        now, then = self.run.header["config"], saved.get("config", {})
        info = self.run.header["info"]
        same_model = now["model"] == then.get("model") and repr(info) == repr(saved.get("info", info))
        lasting = exclude(*LAUNCH_SETTINGS)
        same_flags = same_model and lasting(now["train"]) == lasting(then.get("train", {}))
        parts = self.state.parts
        for name in sorted(parts, key=lambda name: follows_the_step(parts[name])):  # a scheduler after its optimizer
            try:
                if not self.cfg.eval_only or name not in self.state.built_with:
                    self.state.load(name, saved, same_model, same_flags)
            except (RuntimeError, ValueError, KeyError) as error:
                refuse_misfit(name, error, now, then)
        self.start |= include(*self.start)(saved)
        self.saved_step, self.saved_signature = self.start["step"], self.state.signature()
        every = then.get("train", {}).get("keep_every")
        self.kept = set(saved.get("kept", []))
        self.kept |= {step for step in list_checkpoints(self.run.folder.path) if every and step % every == 0}
        say(f"running on {WORLD_SIZE} x {self.run.device.type}, with AMP {self.run.amp_dtype or 'off'}")
        return self.saved_step

    def prepare_folder(self) -> Record | None:
        """Brings the folder back to the restored step. Returns that step's record, if it has yet to be reported."""
        is_owed, reason = from_rank_zero(self.rewind)
        if reason:
            stop_run(reason)
        self.run.first_step = self.saved_step
        self.run.has_work = is_owed or (self.saved_step < self.cfg.steps and not reason)
        return self.start["record"] | {"time": self.saved_at} if is_owed else None

    def rewind(self) -> tuple[bool, str]:
        self.run.folder.claim()
        out_dir, step = self.run.folder.path, self.saved_step
        set_aside_later_files(out_dir, step)
        reason = reason_for_stop(out_dir, step)
        if step < self.cfg.steps and not reason:
            announce(out_dir, self.run.header["config"])
        marker = out_dir / UNSETTLED_FILE
        is_unsettled = marker.exists() and marker.read_text() == str(step) and not self.start["settled"]
        is_owed = rewind_log(out_dir, self.cfg, step, is_unsettled)
        if not is_owed:
            marker.unlink(missing_ok=True)
        return is_owed, reason

    # Saving

    def save(self, record: Record) -> None:
        """Returns once the state is copied. The file follows."""
        if record["step"] != self.saved_step:
            began = time.perf_counter()
            self.save_step(record, settled=False)
            record["perf/save_seconds"] = from_rank_zero(lambda: time.perf_counter() - began)

    def save_if_best(self, record: Record, score: float) -> None:
        if self.run.watchdog.stop > 0 and score == math.inf:
            return  # the validation was cut short, and there is no time to verify best.pt
        if self.best_score is None:
            self.best_score, self.best_step = from_rank_zero(self.read_best)
        assert self.best_score is not None
        score = from_rank_zero(lambda: float(score))
        if score < self.best_score:
            self.best_score, self.best_step = score, record["step"]
            content = self.content_at(record, fresh=False) | {"score": score}
            self.in_turn(lambda out_dir: self.write(out_dir, out_dir / "checkpoints" / "best.pt", content))

    def read_best(self) -> tuple[float, int]:
        path = self.run.folder / "checkpoints" / "best.pt"
        if not (path.exists() and is_whole(path)):
            return math.inf, 0
        best = read_checkpoint(path)
        return best["score"], best["step"]

    def close_step(self, record: Record) -> None:
        """Saves if the run is to stop, and again if the report has changed a saved state, such as a patience."""
        step = record["step"]
        is_saved = step == self.saved_step
        must_save = is_saved and on_any_rank(self.state.signature() != self.saved_signature)
        if self.run.watchdog.vote():
            self.note_stop(step)
            self.run.writer.wait()
            must_save |= not from_rank_zero(lambda: checkpoint_path(self.run.folder.path, step).exists())
        if must_save:
            self.run.writer.allow_last_try()
            self.save_step(record, settled=True)
        if is_saved:
            self.in_turn(lambda out_dir: (out_dir / UNSETTLED_FILE).unlink(missing_ok=True))

    def note_stop(self, step: int) -> None:
        note = {"step": step, "reason": self.run.watchdog.reason}
        if note["reason"]:
            self.in_turn(lambda out_dir: write_json(out_dir / STOP_FILE, note))

    def save_step(self, record: Record, settled: bool) -> None:
        self.before_first_save()
        self.before_first_save = lambda: None
        self.note_stop(record["step"])
        content = self.content_at(record, fresh=True) | {"settled": settled}
        self.saved_step, self.saved_signature = record["step"], self.state.signature()
        self.saved_at = record.get("time", self.saved_at)
        self.in_turn(partial(self.write_step, content))

    def content_at(self, record: Record, fresh: bool) -> Record:
        if fresh or self.content_step != record["step"]:
            self.content = {}
            self.run.writer.wait()  # the write before this one reads the tensors that are about to be overwritten
            self.content, self.content_step = self.copy_state(record["step"]), record["step"]
        about = {"step": record["step"], "record": dict(record), "kept": sorted(self.kept)}
        return self.run.header | self.content | about

    def copy_state(self, step: int) -> Record:
        content = self.state.gather()
        if RANK > 0:
            return {}
        return self.host_copy.take(content) if self.run.writer.in_background else content

    # On the writer's thread

    def in_turn(self, task: Callable[[Path], None]) -> None:
        def in_our_folder() -> None:
            out_dir = self.run.folder.path
            try:
                task(out_dir)
            except (OSError, RuntimeError):
                if self.run.folder.path == out_dir:
                    raise
                task(self.run.folder.path)  # the folder was lost meanwhile

        if RANK == 0:
            self.run.writer.do(in_our_folder)

    def write_step(self, content: Record, out_dir: Path) -> None:
        log_utils.sync_to_disk(out_dir / log_utils.METRICS_FILE)
        if not content["settled"]:
            (out_dir / UNSETTLED_FILE).write_text(str(content["step"]))
        self.write(out_dir, checkpoint_path(out_dir, content["step"]), content)
        prune(out_dir, self.cfg.keep, self.cfg.keep_every, self.kept)

    def write(self, out_dir: Path, path: Path, content: Record) -> None:
        self.state.check_finite(content, content["step"])
        with log_utils.atomic_write(path) as file:
            torch.save(content, file)
            file.flush()
            check_loadable(file.name)
            if self.run.folder.path != out_dir:
                raise OSError(f"{out_dir} is no longer this job's")
