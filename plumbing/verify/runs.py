"""The short runs of a fork that the rows compare."""

import argparse
import math
import shutil
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from plumbing.verify.gaps import checkpoints, load
from plumbing.verify.launching import Crash, run_processes

STILL: dict[str, Any] = {"steps": 2, "save_every": 1, "eval_every": 0, "lr": 1e-20, "amp": "off"}  # no weight moves


class CannotTell(Exception):
    """The runs differ by right, or cannot be made here."""


class Runs:
    """Building it makes the runs that every row needs. The others are made on first use."""

    def __init__(self, script: str, flags: list[str], folder: Path, steps: int) -> None:
        self.script, self.folder = script, folder
        self.flags = [*flags, "--trackers=none", "--eval-only=false", "--keep=1000", "--workers=0", "--log-every=1"]
        self.least_processes = 1
        self.usual: dict[str, Any] = {}
        began = time.monotonic()
        self.whole = self.first_run()
        self.cfg = argparse.Namespace(**load(checkpoints(self.whole)[1])["config"]["train"])
        self.stop = steps // 2 - 1  # before the first validation, which has its own row
        self.usual = {
            "steps": steps,
            "save_every": self.stop,
            "eval_every": self.stop + 1,
            "micro_batch_size": min(self.cfg.micro_batch_size, math.ceil(self.cfg.batch_size / 2)),  # one for each rank
            "timeout": 120 + 10 * (time.monotonic() - began),
        }
        has_devices = self.cfg.device == "cpu" or torch.accelerator.device_count() > 1
        self.most_processes = 2 if has_devices and self.cfg.batch_size > 1 else self.least_processes
        self.base = self.make("base")

    def first_run(self) -> Path:
        """It tells the settings, and whether the fork needs two processes, as a sharded one does."""
        try:
            return self.make("whole", **STILL)
        except Crash as crash:
            if "--steps or --epochs" in str(crash) and "--epochs=0" not in self.flags:
                self.flags.append("--epochs=0")
                return self.first_run()
            self.least_processes = 2
            with suppress(Crash):
                return self.make("whole_on_two", **STILL)
            raise

    def make(self, name: str, processes: int = 0, python_flags: tuple[str, ...] = (), **changes: Any) -> Path:
        """Runs the script with the user's flags, followed by ours, which win."""
        settings = self.usual | changes | {"out_dir": self.folder / name}
        ours = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        command = [sys.executable, *python_flags, self.script, *self.flags, *ours]
        run_processes(command, processes or self.least_processes)
        return self.folder / name

    def go_on(self, run: Path, step: int, name: str, **changes: Any) -> Path:
        """Resumes a copy of the run, as a kill after that step's save would have left it."""
        if step not in checkpoints(run):
            raise CannotTell(f"the run has no checkpoint of step {step}")
        later = [path.name for saved, path in checkpoints(run).items() if saved > step]
        shutil.copytree(run, self.folder / name, ignore=shutil.ignore_patterns("best*.pt", "stopped.json", *later))
        return self.make(name, **changes)

    @cached_property
    def again(self) -> Path:
        return self.make("again")

    @cached_property
    def on_two(self) -> Path:
        return self.base if self.most_processes == self.least_processes else self.make("two", processes=2)

    @cached_property
    def unbroken(self) -> Path:
        """The run to resume: on two processes, unless those crash, which is their own row's to tell."""
        try:
            return self.on_two
        except Crash:
            return self.base

    @cached_property
    def plain_resume(self) -> Path:
        return self.resume("resumed")

    def resume(self, name: str, *python_flags: str) -> Path:
        processes = self.least_processes if self.unbroken == self.base else 2
        return self.go_on(self.unbroken, self.stop, name, processes=processes, python_flags=python_flags)
