"""Saves and restores a run. Every rank calls each method, and rank 0 writes, beside training."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from log_relay.files import sync_to_disk
from log_utils import METRICS_FILE, Record, exclude, include
from plumbing.job.console import fail, say, warn
from plumbing.job.flags import LAUNCH_SETTINGS, flag_name
from plumbing.job.folder import STOP_FILE, write_json
from plumbing.job.ranks import RANK, WORLD_SIZE, from_rank_zero, on_any_rank
from plumbing.job.watchdog import stop_run
from plumbing.saving import best, frozen, history
from plumbing.saving.files import checkpoint_path, list_checkpoints, prune, read_checkpoint, write_file
from plumbing.saving.history import UNSETTLED_FILE
from plumbing.saving.start import MOVED_FILE
from plumbing.saving.state import State
from plumbing.saving.writer import HostCopy
from plumbing.step.gradients import Gradients
from plumbing.step.optimizers import follows_the_step
from plumbing.step.weights import Averages

if TYPE_CHECKING:
    from plumbing.run import Run


def refuse_misfit(name: str, error: Exception, now: Record, then: Record) -> NoReturn:
    now, then = (config["data"] | config["model"] for config in (now, then))
    changed = " ".join(f"{flag_name(key)} {then[key]}" for key in then if now.get(key) != then[key])
    cause = " ".join(str(error).split())[:300]
    fail(f"the checkpoint's {name} does not fit: {cause}\nGo back to {changed or 'its code and data'}.")


class Checkpoints:
    """`state` names all that a checkpoint holds. Until run.steps() begins, its parts stay as they were built."""

    def __init__(self, run: "Run", state: Record) -> None:
        self.run = run
        self.cfg = run.cfg
        self.gradients = [part for part in state.values() if isinstance(part, Gradients)]
        for gradients in self.gradients:
            gradients.averages = [part for part in state.values() if isinstance(part, Averages)]
        if isinstance(state.get("gradients"), Gradients):
            state = state | {"bad_steps": state["gradients"].bad_steps}
        self.state = State(state)
        self.frozen = frozen.Frozen({} if getattr(self.cfg, "save_frozen", True) else state)
        self.scheduled = [part.optimizer for part in state.values() if isinstance(part, LRScheduler)]
        self.host_copy = HostCopy()
        self.content: Record = {}  # the state at content_step
        self.content_step = self.saved_step = -1
        self.saved_signature = 0
        self.kept: set[int] = set()  # for good, by an earlier --keep-every
        self.best_score = math.inf
        self.has_rival = False  # best.pt has been read, and is known to be of this job's metric
        self.before_first_save: Callable[[], None] = lambda: None
        self.start: Record = {"step": 0, "record": {}, "settled": False, "config": {}}  # of the one that is resumed
        self.best_step = 0  # known after save_if_best
        self.saved_at = from_rank_zero(time.time)  # the "time" of the last saved record, or the job's start

    # Starting

    def restore(self) -> int:
        """Fills the state from the checkpoint that the run starts from, if any. Returns its step."""
        if self.saved_step >= 0:
            return self.saved_step
        saved, self.run.saved = self.run.saved, {}  # it maps a file that will be pruned
        now, then = self.run.header["config"], saved.get("config", {})
        info = self.run.header["info"]
        same_model = now["model"] == then.get("model") and repr(info) == repr(saved.get("info", info))
        lasting = exclude(*LAUNCH_SETTINGS)
        same_flags = same_model and lasting(now["train"]) == lasting(then.get("train", {}))
        parts = self.state.parts
        frozen.put_back(saved, parts)
        # Modules come before their averages, and a scheduler after its optimizer.
        for name in sorted(parts, key=lambda name: follows_the_step(parts[name]) - isinstance(parts[name], nn.Module)):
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
        self.run.start_watchdog()
        return self.run.step if self.cfg.eval_only else self.saved_step

    def peak_rates(self, optimizers: Record) -> Iterator[tuple[Record, float]]:
        """Each parameter group, and the rate it was built with. Those with a scheduler in `state` are left out."""
        for name, optimizer in optimizers.items():
            built = self.state.built_with.get(self.state.name_of(optimizer))
            if built is None:
                fail(f"{name} is in no checkpoint, so a resume would reset it; name it in `state`")
            if len(optimizer.param_groups) != len(built):
                fail(f"{name} has gained a parameter group, which a resume would lack; build it with all its groups")
            if optimizer not in self.scheduled:
                yield from zip(optimizer.param_groups, [group["lr"] for group in built], strict=True)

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
        header = self.run.header
        history.set_aside_foreign_files(out_dir, step)
        history.set_aside_later_files(out_dir, step)
        reason = history.reason_for_stop(out_dir, step)
        if step < self.cfg.steps and not reason:
            prune(out_dir, self.cfg.keep, self.cfg.keep_every, self.kept)  # before any write: the disk may be full
            if step == 0 and ((out_dir / best.BEST).exists() or (out_dir / METRICS_FILE).exists()):
                say(f"{out_dir} has no checkpoint to resume from, so the run starts over at step 0")
            history.write_config(out_dir, header["config"])
            history.save_origin_from_the_run(out_dir, header["origin"] if step == 0 else [])
            history.note_job(out_dir, step, self.run.sources, header["config"], self.start["config"])
            say(f"to resume: {self.run.resume_command()}")
        marker = out_dir / UNSETTLED_FILE
        is_unsettled = marker.exists() and marker.read_text() == str(step) and not self.start["settled"]
        is_owed = history.rewind_log(out_dir, self.cfg, step, is_unsettled)
        best.roll_back(out_dir, step)
        if not is_owed:
            marker.unlink(missing_ok=True)
        return is_owed, reason

    # Saving

    def save(self, record: Record) -> None:
        """Returns once the state is copied. The file follows."""
        self.run.watchdog.vote()  # a rank whose report has raised expects one; close_step then saves
        if record["step"] != self.saved_step and not self.run.watchdog.failure:
            began = time.perf_counter()
            self.save_step(record, settled=False)
            record["perf/save_seconds"] = from_rank_zero(lambda: time.perf_counter() - began)

    def save_if_best(self, record: Record, score: float = math.inf, lowest: str = "", highest: str = "") -> None:
        """Saves best.pt if the record has the `lowest` or `highest` value of that key yet, or the lowest `score`."""
        key = lowest or highest
        if key in record:
            score = record[key] if lowest else -record[key]
        elif key and key != "val/loss" and "perf/eval_seconds" in record:
            warn(f"a record has no {key}, so its step cannot be best.pt; let the model return that metric")
        if self.run.watchdog.must_hurry() and (score == math.inf or self.run.watchdog.failure):
            return  # the validation was cut short, and there is no time to verify best.pt
        score = from_rank_zero(lambda: float(score))
        if not self.has_rival:
            self.best_score, self.best_step = from_rank_zero(
                lambda: best.read_rival(self.run.folder.path, record, score)
            )
            self.has_rival = math.isfinite(score)
        if score < self.best_score:
            if 0 < self.best_step <= self.saved_step < record["step"]:
                self.in_turn(best.keep_previous)
            self.best_score, self.best_step = score, record["step"]
            content = self.content_at(record, fresh=False) | {"score": score}
            self.in_turn(lambda out_dir: self.write(out_dir, out_dir / best.BEST, content))

    def best_weights(self) -> Record:
        """The averaged weights of best.pt, once all that is under way has been written. A collective."""
        self.run.writer.wait()
        path = from_rank_zero(lambda: self.run.folder / best.BEST)
        if not path.exists():
            fail(f"there is no {path}, as no step has had a score; give the run a validation set")
        saved = read_checkpoint(path) | {"path": path}
        try:
            frozen.put_back(saved, self.state.parts)
        except SystemExit:
            fail(f"{path} lacks frozen weights that have been trained since; score it with --eval-only --init-from")
        return saved["ema"]

    def close_step(self, record: Record) -> None:
        """Saves if the run is to stop, and again if the report has changed a saved state, such as a patience."""
        step = record["step"]
        is_stopping = self.run.watchdog.vote()  # first: a rank whose report has raised expects a vote
        is_saved = step == self.saved_step
        must_save = is_saved and on_any_rank(self.state.signature() != self.saved_signature)
        if is_stopping:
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
        self.frozen.leave_out(content)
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
        sync_to_disk(out_dir / METRICS_FILE)
        if not content["settled"]:
            (out_dir / UNSETTLED_FILE).write_text(str(content["step"]))
        self.write(out_dir, checkpoint_path(out_dir, content["step"]), content)
        prune(out_dir, self.cfg.keep, self.cfg.keep_every, self.kept)
        for outdated in (best.PREVIOUS, MOVED_FILE):
            (out_dir / outdated).unlink(missing_ok=True)

    def write(self, out_dir: Path, path: Path, content: Record) -> None:
        def check_ownership() -> None:
            if self.run.folder.path != out_dir:
                raise OSError(f"{out_dir} is no longer this job's")

        self.state.check_finite(content, content["step"])
        write_file(path, content, check_ownership)
