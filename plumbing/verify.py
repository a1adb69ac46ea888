"""Tests the fork in this folder, by comparing short runs that must agree: python -m plumbing.verify FLAGS"""

import argparse
import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROUNDING = 1e-4  # relative, for each step in float32
ADAM_ROUNDING = 0.2  # of the weights' movement: Adam makes whole steps out of gradients that are only rounding
NOISE_MARGIN = 10
CLOCKS = r"(^|[/_])(perf|time|seconds?|sec|ms|memory)($|[/_])"
NOTHING = "$^"  # a pattern that matches no key
STILL: dict[str, Any] = {"steps": 2, "save_every": 1, "eval_every": 0, "lr": 1e-20, "amp": "off"}  # no weight moves

# Runs the script with another seed for build_model alone. Another --seed would change the data and its noise too.
REBUILT = """
import os, random, runpy, sys, numpy, torch
sys.argv.pop(0)
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
import model
def build_model(*arguments, build=model.build_model, **options):
    for seed in torch.manual_seed, numpy.random.seed, random.seed:
        seed(20240607)
    return build(*arguments, **options)
model.build_model = build_model
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Gap(NamedTuple):
    step: int
    size: float  # relative
    text: str


class Crash(Exception):
    """A run has failed. The text is the end of its output."""


class CannotTell(Exception):
    """The runs differ by right, or cannot be made here."""


def run_processes(command: list[str], processes: int) -> None:
    """It leaves no rank or loader worker behind. The script's own --timeout ends a hang."""
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 4))}  # alike in all runs, or they round apart
    env = threads | dict(os.environ) | {"WANDB_MODE": "disabled", "NVIDIA_TF32_OVERRIDE": "0"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start = partial(subprocess.Popen, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
        ranks = [start(command, env=env | variables) for variables in rank_variables(processes)]
        try:
            codes = [rank.poll() for rank in ranks]
            while None in codes and not any(codes):
                time.sleep(0.05)
                codes = [rank.poll() for rank in ranks]
        finally:
            for rank in ranks:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(rank.pid, signal.SIGKILL)
                rank.wait()
        if any(codes):
            output.seek(0)
            raise Crash("    ".join(["the run ends with an error:\n", *output.readlines()[-20:]]).rstrip())


def rank_variables(processes: int) -> list[dict[str, str]]:
    """What torchrun would set. It would cost one more import of torch."""
    if processes == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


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


class Experiments:
    """Each row returns its first difference, or nothing. Its docstring has its title, and the usual cause and fix."""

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

    def rounding(self, run: Path) -> float:
        path = min(checkpoints(run).values())
        amp = load(path)["config"]["train"]["amp"]
        is_mixed = amp.endswith("16") or (amp == "auto" and self.cfg.device != "cpu")
        has_halves = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights(path).values())
        return ROUNDING * (300 if is_mixed or has_halves else 1)

    def noise(self, gaps: Callable[[Path, Path], list[Gap]]) -> float:
        """How far runs may differ, given how far two identical ones do."""
        return NOISE_MARGIN * max((gap.size for gap in gaps(self.base, self.again)), default=0)

    def unless_noisy(self, gaps: list[Gap]) -> str:
        if not gaps and self.noise(logged_gaps) > 0.1:
            raise CannotTell("two identical runs differ too much; mend that first")
        return earliest(gaps)

    def compare(self, one: Path, other: Path, skip: str = NOTHING, rounds: bool = False) -> str:
        def beyond(in_logs: float, in_weights: float) -> list[Gap]:
            rounding = 0.0
            if rounds or in_logs or in_weights:  # one pair of runs may show less noise than the next
                rounding = self.rounding(one)
                in_weights += ADAM_ROUNDING
            gaps = [gap for gap in logged_gaps(one, other, skip) if gap.size > in_logs + rounding * gap.step]
            return gaps + [gap for gap in saved_gaps(one, other, skip) if gap.size > in_weights]

        if not beyond(0, 0):
            return ""
        return self.unless_noisy(beyond(self.noise(logged_gaps), self.noise(saved_gaps)))

    def twice(self) -> str:
        """The same command twice
        a generator that is not seeded, the order of a set, or kernels that are not deterministic. Draw from the global
        generators, sort the set, or call torch.use_deterministic_algorithms(True)."""
        return earliest(logged_gaps(self.base, self.again) + saved_gaps(self.base, self.again))

    def resumed(self) -> str:
        """Stopped and resumed
        a counter, queue, teacher or generator that is not saved, or a model that is copied after the restore. Make it
        a buffer or name it in `state`, and copy a reference right after the model is built."""
        return self.compare(self.unbroken, self.plain_resume)

    def rebuilt(self) -> str:
        """Loaded into a model built under another seed
        a random tensor in a plain attribute or a buffer that is not persistent, which no checkpoint holds. Use
        register_buffer, or draw it from a generator with a fixed seed of its own."""
        return self.compare(self.plain_resume, self.resume("rebuilt", "-c", REBUILT))

    def processes(self) -> str:
        """One process against two
        an edit or a buffer that differs by rank, data that splits itself, or another row's fault. Return the whole
        dataset on each rank, and all-reduce what a rank counts. A loss that gathers from all ranks differs by right."""
        if self.least_processes > 1:
            raise CannotTell("the fork does not run on one process")
        if self.most_processes == 1:
            raise CannotTell("that needs a batch of two, and two accelerators or --device cpu")
        keys = " ".join(weights(checkpoints(self.whole)[1]))
        if re.search(r"[._]_?u\b", keys):
            raise CannotTell("spectral norm takes a step in each forward pass of a rank")
        statistics = r"running_|num_batches|^val/" if "running_mean" in keys else NOTHING  # of rank 0's batches alone
        return self.compare(self.base, self.on_two, skip=statistics, rounds=True)

    def workers(self) -> str:
        """No workers against two
        a file handle that workers share, a dataset's own generator, an example that is changed in place, or a change
        that never reaches the workers. Open files on first use, draw from the global generators, clone the example,
        or give the dataset a set_step(step)."""
        return self.compare(self.base, self.make("workers", workers=2))

    def halves(self) -> str:
        """Whole micro-batches against halves
        a mean over tokens with no "weight" in the output, or a per-example metric beside such a weight. Return
        "weight": the count, or the sum of class weights, and Mean(metric, examples). A loss that compares a batch's
        examples differs by right."""
        if self.cfg.micro_batch_size == 1:
            raise CannotTell("a micro-batch of 1 has no halves")
        halves = self.make("halves", **STILL, micro_batch_size=math.ceil(self.cfg.micro_batch_size / 2))
        allowed = self.rounding(halves) + self.noise(logged_gaps)
        gaps = [gap for gap in logged_gaps(self.whole, halves) if gap.size > allowed]
        if not gaps:
            return self.unless_noisy(gaps)
        changed = [gap for gap in saved_gaps(self.whole, halves) if gap.size > ROUNDING]
        if changed:
            raise CannotTell(f"the model's state depends on the cut, as BatchNorm's does: {earliest(changed)}")
        # Other draws on the same examples show what is random. After halves, micro-batches have other seeds.
        in_training = [gap for gap in gaps if not gap.text.startswith("val/")]
        if in_training and self.is_unchanged(halves, "renumbered", self.cfg.seed, skip="^val/"):
            return earliest(in_training)
        has_validation = b'"val/' in (halves / "metrics.jsonl").read_bytes()
        if has_validation and self.is_unchanged(self.whole, "reseeded", self.cfg.seed + 1, skip="^(?!val/)"):
            return earliest([gap for gap in gaps if gap not in in_training])
        raise CannotTell("they differ, but so do the draws or the examples; try without dropout and augmentation")

    def is_unchanged(self, source: Path, name: str, seed: int, skip: str) -> bool:
        """Whether step 2 is the first run's, when it is taken in whole micro-batches after step 1 of `source`."""
        with suppress(Crash):  # the script refuses validation data that the seed has changed
            probe = self.go_on(source, 1, name, **STILL, micro_batch_size=self.cfg.micro_batch_size, seed=seed)
            return not any(gap.step == 2 and gap.size > 1e-6 for gap in logged_gaps(self.whole, probe, skip))
        return False

    def unwatched(self) -> str:
        """With and without validation and samples
        a validation pass or save_sample that changes an attribute, a cache or a generator that training uses. Change
        such things only `if self.training`."""
        unwatched = self.make("unwatched", eval_every=0)
        return self.compare(self.base, unwatched, skip=r"^(?!train/|grad_norm|model\.|ema\.)")


def judge(row: Callable[[], str]) -> str:
    title, cause = str(row.__doc__).split("\n", 1)
    try:
        difference = row()
    except CannotTell as reason:
        return f"{title}: cannot be told: {reason}"
    except Crash as crash:
        return f"{title}: FAILS: {crash}"
    return f"{title}: FAILS: {difference}. Usually {' '.join(cause.split())}" if difference else f"{title}: holds"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--script", default="train.py", help="the script to test, which gets all other flags")
    parser.add_argument("--verify-steps", type=int, default=8, help="steps in each run (default: 8)")
    args, flags = parser.parse_known_args()
    if not Path(args.script).is_file() or args.verify_steps < 4 or "RANK" in os.environ:
        parser.error(f"run this with plain python, in the folder of {args.script}, for at least 4 steps")
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    print(f"comparing runs of {args.script}, of up to {args.verify_steps} steps each", flush=True)
    has_failed = False
    with tempfile.TemporaryDirectory(prefix="verify_") as folder:
        try:
            each = Experiments(args.script, flags, Path(folder), args.verify_steps)
            rows = each.twice, each.resumed, each.rebuilt, each.processes, each.workers, each.halves, each.unwatched
            for row in rows:
                verdict = judge(row)
                print(verdict, flush=True)
                has_failed |= ": FAILS: " in verdict
        except Crash as crash:
            raise SystemExit(f"error: {crash}") from None
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
