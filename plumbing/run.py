"""A job's start and end: its settings, device, processes, folder and starting point, and how it went."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

import log_utils
from log_utils import Record
from plumbing.job.console import fail, say
from plumbing.job.devices import LOCAL_RANK, amp_dtype, pick_device
from plumbing.job.flag_types import plain
from plumbing.job.flags import LAUNCH_SETTINGS, SECTION_NAMES, check_config, make_config, read_flags, settle_sections
from plumbing.job.folder import STOP_FILE, RunFolder, choose_out_dir, resume_command
from plumbing.job.processes import join_processes
from plumbing.job.ranks import RANK, from_rank_zero
from plumbing.job.watchdog import Watchdog
from plumbing.saving.files import FORMAT, check_savable, load_starting_point
from plumbing.saving.writer import Writer

LAST_WRITE_SECONDS = 300  # that a hung job gives a checkpoint that is under way


class Run:
    """It holds what the job was started with, and drives nothing."""

    header: Record  # what every checkpoint says of the run
    watchdog: Watchdog

    def __init__(self, train_config: Any, model_config: Any, data_config: Any) -> None:
        sections = dict(zip(SECTION_NAMES, (train_config, model_config, data_config), strict=True))
        flags = read_flags(sections)
        launch = check_config(make_config(train_config, flags))  # the flags alone, without a checkpoint's settings
        self.device = pick_device(launch.device)
        join_processes(self.device, launch.timeout)
        out_dir = from_rank_zero(lambda: choose_out_dir(launch))
        self.folder = RunFolder(out_dir)
        self.saved = load_starting_point(out_dir, launch)
        self.configs = settle_sections(sections, flags | {"out_dir": str(out_dir)}, self.saved)
        self.cfg = cfg = self.configs[0]
        self.trackers = log_utils.parse_trackers(cfg.trackers) if RANK == 0 and not cfg.eval_only else []
        self.amp_dtype = amp_dtype(cfg.amp, self.device)
        self.autocast = torch.autocast(self.device.type, self.amp_dtype, enabled=self.amp_dtype is not None)
        self.writer = Writer(cfg.background_saves)
        self.job = log_utils.Job()
        self.first_step, self.has_work = 0, True

    def describe_data(self, train: int | None, val: dict[str, int | None], info: Record) -> None:
        self.header = describe(self.configs, train, val, info, self.saved)

    def start_watchdog(self) -> Watchdog:
        """From here on, a signal saves and stops, and a hang is an error."""
        self.watchdog = Watchdog(self.cfg.timeout)
        self.watchdog.before_exit = lambda: self.writer.wait(min(LAST_WRITE_SECONDS, self.cfg.timeout))
        return self.watchdog

    @contextmanager
    def feeding_trackers(self) -> Iterator[None]:
        with log_utils.background_relays(self.folder.path, self.trackers, note_job=self.has_work) as self.job:
            yield

    def write_sample(self, step: int, save_sample: Callable[[Path], Any], until_signal: bool = True) -> Record:
        """Calls `save_sample` with a path that lacks a suffix, and returns the record's entry for the file."""
        out_dir = self.folder.path
        stem = out_dir / ("eval" if self.cfg.eval_only else "samples") / f"step_{step:08d}"
        try:
            stem.parent.mkdir(parents=self.cfg.eval_only, exist_ok=True)
            path = self.watchdog.unless_stopped(lambda: save_sample(stem)) if until_signal else save_sample(stem)
        except OSError:
            if self.folder.path == out_dir:
                raise
            return {}  # the folder is lost, and the run is about to say so
        return {"sample": os.path.relpath(path, out_dir)} if path else {}

    def finish(self, step: int) -> int:
        """Waits for the last checkpoint, says how the job went, and returns its exit code. A collective."""
        watchdog = self.watchdog
        was_stopped = watchdog.stop
        self.writer.wait()
        watchdog.vote()
        if not was_stopped:
            watchdog.stop = 0  # a signal that comes now has stopped nothing
        if not self.cfg.eval_only and not self.writer.has_failed:
            self.say_outcome(step)
        if watchdog.failure and LOCAL_RANK == 0:
            with suppress(OSError):
                print(f"error: {watchdog.failure}", file=sys.stderr, flush=True)
        self.job.exit_code = watchdog.finish()
        return self.job.exit_code

    def say_outcome(self, step: int) -> None:
        watchdog, out_dir = self.watchdog, self.folder.current
        advice = ""
        if watchdog.failure:
            outcome = "stopped by an error"
        elif watchdog.stop > 0:
            outcome = f"stopped by {signal.Signals(watchdog.stop).name}"
        elif watchdog.reason:
            outcome = f"the run has stopped itself ({watchdog.reason})"
            advice = f"To train on, delete {out_dir / STOP_FILE}"
        else:
            outcome = "the run is finished"
            advice = f"To extend it, pass --steps with more than {step}"
        say_where(outcome, out_dir, step)
        if watchdog.stop > 0 and not watchdog.failure:
            say(f"to resume: {resume_command(out_dir)}")
        if advice and step == self.first_step:
            say(f"no step was taken, and no flag has had an effect. {advice}; to start another, give a new --out-dir.")


def say_where(outcome: str, out_dir: Path, step: int) -> None:
    paths = [path for folder in ("checkpoints", "samples") for path in out_dir.glob(f"{folder}/step_{step:08d}*")]
    say("\n  ".join([f"{outcome} at step {step}:", *map(str, paths)]))


def count(length: int | None) -> str:
    return "streamed" if length is None else f"{length:,}"


def describe(configs: list[Any], train: int | None, val: dict[str, int | None], info: Record, saved: Record) -> Record:
    """Checks the data, and returns what every checkpoint says of the run. A collective."""
    if train == 0:
        fail("the training set is empty; check the data's flags and build_datasets")
    examples = [train, *val.values()]
    config = dict(zip(SECTION_NAMES, map(plain, configs), strict=True))
    shared = log_utils.exclude(*LAUNCH_SETTINGS)(config["train"]) | config["model"]
    shared |= {"examples": examples, "validation sets": list(val)}
    differing = [key for key, value in from_rank_zero(lambda: shared).items() if repr(shared.get(key)) != repr(value)]
    if differing:
        fail(f"rank {RANK} differs from rank 0 in {', '.join(differing)}; give every node the same flags and data")
    check_savable(info)

    sizes = [count(length) + (f" ({split[4:]})" if split != "val" else "") for split, length in val.items()]
    facts = [f", {k} {len(v) if type(v) is list else v}" for k, v in info.items() if type(v) in (int, list)]
    say(f"data: {count(train)} training and {' + '.join(sizes)} validation examples{''.join(facts)}")
    for number, (split, length) in enumerate(val.items()):
        if length == 0 and split == "val":
            say("the validation set is empty, so validation is skipped")
        elif length == 0:
            say(f"{split} is empty, so it is skipped{'' if number else ', and there is no val/loss or best.pt'}")
    if "step" in saved and repr([saved["info"], saved["examples"]]) != repr([info, examples]):
        had = " and ".join(map(count, saved["examples"]))
        say(f"warning: the data has changed since the checkpoint, which had {had}")
    return {"format": FORMAT, "config": config, "info": info, "examples": examples}
