"""The run's folder, from a job's claim on it to its last word."""

import inspect
import itertools
import os
import signal
import time
import uuid
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import log_utils
from log_utils import Record, hide_secrets
from plumbing.job.restarts import may_restart
from plumbing.job.stopping import Stop
from plumbing.job.trackers import open_trackers
from plumbing.messages import fail, require, say
from plumbing.ranks import RANK, from_rank_zero, gather
from plumbing.records import is_validated
from plumbing.storage.checkpoints import Checkpoints
from plumbing.storage.files import read_json, write_json
from plumbing.storage.header import has_same_data
from plumbing.storage.jobs import note_job, say_changed_code
from plumbing.storage.reading import list_checkpoints
from plumbing.storage.state import State
from plumbing.storage.writer import Writer


class Launch(Protocol):
    out_dir: str
    eval_only: bool


class Keeping(Protocol):
    """The settings that decide what a folder holds."""

    steps: int
    eval_every: int
    keep: int
    keep_every: int
    background_saves: bool
    save_frozen: bool


class RunFolder:
    """Rank 0 locks it and writes in it. Building one is a collective, and leaving it ends all that writes there."""

    def __init__(self, launch: Launch, command: list[str], sections: dict[str, Any]) -> None:
        fix = "give an --out-dir, or a restart would start over"
        require(launch.out_dir or not may_restart(), f"with --max-restarts, {fix}")
        new_name = from_rank_zero(lambda: f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}")
        self.name = os.path.expanduser(launch.out_dir or new_name)
        if self.name.startswith("~"):
            fail(f"--out-dir {self.name} is in the home of an unknown user; write the whole path")
        self.path = Path(self.name)
        self.samples = self.path / ("eval" if launch.eval_only else "samples")
        self.command = hide_secrets(command)
        files = [Path(inspect.getfile(cls)) for cls in sections.values()]
        self.sources = {file: file.read_bytes() for file in files}  # now, before any edit
        self.logged_step = 0  # up to which the log was complete when this job began
        self.lock: Any = None
        self.writers = ExitStack()
        if RANK == 0 and launch.out_dir and not launch.eval_only:  # a new name is made only once all checks have passed
            self.claim()

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *error: Any) -> None:
        with self.lock or nullcontext():
            self.writers.__exit__(*error)

    def claim(self) -> None:
        """Refuses a folder whose files are not a run's, or that another job is using."""
        ours = ["config.json"]
        if not list_checkpoints(self.path / "checkpoints"):
            ours += ["metrics.jsonl", "checkpoints/*", "samples/step_*"]
        if "torch_version" not in read_json(self.path / "config.json"):
            for path in itertools.chain(*map(self.path.glob, ours)):
                fail(f"{path} is not from a run of train.py; move it, or choose another --out-dir")
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock = (self.path / "train.lock").open("ab")
        try:
            os.lockf(self.lock.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            fail(f"another job is using {self.path}; stop it, or choose another --out-dir")
        except OSError:
            say(f"the file system of {self.path} has no locks, so nothing keeps a second job out of it")

    def check_lock(self) -> None:
        """Once the folder has been removed, another job may have its name."""
        if self.lock:
            path = self.path / "train.lock"
            is_ours = path.exists() and os.path.samestat(path.stat(), os.fstat(self.lock.fileno()))
            require(is_ours, f"{self.path} or its train.lock was removed or replaced, so this job writes no more there")

    def resume(self, cfg: Keeping, state: Record, header: Record, saved: Record, stop: Stop) -> Checkpoints:
        """Loads `saved` into `state`, and brings the checkpoints and the log back to its step. A collective."""
        if RANK == 0 and saved["step"]:
            say_changed_code(self.path, self.sources)
        writer = self.writers.enter_context(closing(Writer(cfg.background_saves, before_each=self.check_lock)))
        parts = State(state, header, cfg.save_frozen)
        checkpoints = Checkpoints(self.path, parts, writer, cfg.keep, cfg.keep_every, partial(self.note_request, stop))
        checkpoints.restore(saved)
        if RANK == 0 and not self.lock:
            self.claim()
        checkpoints.roll_back(is_comparable=partial(has_same_data, header))  # it makes room, so it precedes any write
        self.logged_step = from_rank_zero(lambda: self.enter(cfg, header["config"], saved, stop))
        saved.clear()  # it maps a file that will be pruned
        return checkpoints

    def enter(self, cfg: Keeping, config: Record, saved: Record, stop: Stop) -> int:
        """Notes the job, and cuts the log back to the checkpoint. Returns the step up to which the log is complete."""
        step = saved["step"]
        stopped = read_json(self.path / "stopped.json")
        if stopped.get("step") == step:
            stop.request(stopped["reason"])
        elif step < cfg.steps:
            (self.path / "stopped.json").unlink(missing_ok=True)
            note_job(self.path, config, saved, self.sources)
        last = log_utils.rewind_log(self.path, step)
        was_due = step == cfg.steps or (cfg.eval_every and step % cfg.eval_every == 0)
        lacks_validation = was_due and not is_validated(last)
        if step and (last.get("step") != step or lacks_validation):
            log_utils.rewind_log(self.path, step - 1)
            return step - 1
        return step

    def note_request(self, stop: Stop, step: int) -> None:
        """Before a save, since a resume does not repeat what led to the request. A collective."""
        reasons = [reason for reason in gather(stop.reason) if reason is not None]
        if reasons and RANK == 0:
            self.check_lock()
            write_json(self.path / "stopped.json", {"step": step, "reason": max(reasons)})

    def sample_stem(self, step: int) -> Path:
        self.check_lock()
        self.samples.mkdir(parents=True, exist_ok=True)
        return self.samples / f"step_{step:08d}"

    def open_trackers(self, trackers: str, config: Record, will_train: bool, stop: Stop) -> list[log_utils.Sink]:
        """Their sinks, which work until the folder is left."""
        return self.writers.enter_context(open_trackers(trackers, self.path, config, self.command, will_train, stop))

    def leave(self, steps: int, checkpoints: Checkpoints, stop: Stop) -> None:
        """Waits for the last write, and says how the job has ended."""
        checkpoints.wait()
        step = checkpoints.record["step"]
        if stop.exit_code:
            outcome = f"stopped by {'an error' if stop.exit_code == 1 else signal.Signals(stop.exit_code - 128).name}"
        elif stop.verdict:
            outcome = f"the run has stopped itself ({stop.reason}); to train on, delete its stopped.json"
        else:
            require(step >= steps, "the loop was left without a save; end it with stop.request(reason)")
            outcome = f"the run is finished; to extend it, pass --steps with more than {step}"
        files = [*self.path.glob(f"checkpoints/step_{step:08d}.pt"), *self.path.glob(f"samples/step_{step:08d}*")]
        say(f"at step {step}, {outcome}", *(f"  {file}" for file in files))
