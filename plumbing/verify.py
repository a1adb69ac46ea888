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
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from log_utils import Record
from plumbing.job.flags import Parser

ROUNDING = 1e-4  # relative, for each step in float32
ADAM_ROUNDING = 0.2  # of the weights' movement: Adam makes whole steps out of gradients that are only rounding
NOISE_MARGIN = 10
CLOCKS = r"(^|[/_])(perf|time|seconds?|sec|ms|memory)($|[/_])"


class Gap(NamedTuple):
    step: int
    size: float  # relative
    text: str


class Crash(Exception):
    """A run has failed. The text is the end of its output."""


class CannotTell(Exception):
    """The runs differ by right, or cannot be made here."""


class Runs:
    """Starts the script with the user's flags, followed by ours, which win."""

    def __init__(self, script: str, flags: list[str], folder: Path) -> None:
        self.script, self.flags, self.folder = script, flags, folder
        self.fields = fields_of(script)
        self.processes, self.patience = 1, math.inf
        self.is_over = threading.Event()

    def make(self, name: str, processes: int = 0, **settings: Any) -> Path:
        out_dir, processes = self.folder / name, processes or self.processes
        quiet = {"trackers": "none", "eval_only": False, "keep": 1000, "workers": 0}
        settings = {key: value for key, value in quiet.items() if key in self.fields} | settings
        ours = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        command = [sys.executable, self.script, *self.flags, f"--out-dir={out_dir}", "--log-every=1", *ours]
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 4))}  # alike in all runs, or they round apart
        env = threads | dict(os.environ) | {"WANDB_MODE": "disabled", "NVIDIA_TF32_OVERRIDE": "0"}
        with tempfile.TemporaryFile() as output:
            start = partial(subprocess.Popen, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
            problem = self.wait([start(command, env=env | rank) for rank in rank_variables(processes)])
            if problem:
                output.seek(0)
                raise Crash("\n    ".join([problem, *output.read().decode(errors="replace").splitlines()[-20:]]))
        return out_dir

    def wait(self, ranks: list[Any]) -> str:
        """Returns what went wrong, if anything did. It leaves no rank or loader worker behind."""
        deadline = time.monotonic() + self.patience
        try:
            while not self.is_over.wait(0.05) and time.monotonic() < deadline:
                codes = [rank.poll() for rank in ranks]
                if any(codes):
                    return f"{self.script} ends with an error:"
                if None not in codes:
                    return ""
            return f"{self.script} hangs, after:"
        finally:
            for rank in ranks:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(rank.pid, signal.SIGKILL)
                rank.wait()

    def copy(self, run: Path, name: str, step: int) -> Path:
        """The run as a kill after that step's save would have left it. Returns that checkpoint."""
        if step not in checkpoints(run):
            raise CannotTell(f"the run has no checkpoint of step {step}")
        later = [path.name for saved, path in checkpoints(run).items() if saved > step]
        shutil.copytree(run, self.folder / name, ignore=shutil.ignore_patterns("best.pt", "stopped.json", *later))
        return checkpoints(self.folder / name)[step]


def fields_of(name: str) -> list[str]:
    """The names that a source file annotates, among which are its flags."""
    return re.findall(r"^ +(\w+): ", Path(name).read_text("utf-8"), re.MULTILINE) if Path(name).is_file() else []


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


def load(path: Path) -> Record:
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def weights(path: Path) -> Record:
    """The tensors of the model, the EMA, and any other module in the state."""
    parts = {name: part for name, part in load(path).items() if isinstance(part, dict) and name != "gradients"}
    found = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.items()}
    return {key: value for key, value in found.items() if torch.is_tensor(value) and value.layout == torch.strided}


def distance(one: torch.Tensor, other: torch.Tensor) -> float:
    if one.shape != other.shape:
        return math.inf
    return float(
        (one.to(torch.cdouble) - other.to(torch.cdouble)).abs().nan_to_num().norm()
    )  # a mask's -inf is no difference


def logged_gaps(one: Path, other: Path, skip: str = "$^") -> list[Gap]:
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


def saved_gaps(one: Path, other: Path, skip: str = "$^") -> list[Gap]:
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


class Experiments:
    """Each row returns its first difference, or nothing. Its docstring has its title, and the usual cause and fix."""

    def __init__(self, runs: Runs, steps: int, pool: ThreadPoolExecutor) -> None:
        self.runs, self.stop = runs, steps // 2 - 1  # it stops before the first validation, which has its own row
        self.still: Record = {"steps": 2, "save_every": 1, "eval_every": 0, "lr": 1e-20, "amp": "off"}
        began = time.monotonic()
        self.whole = self.first_run()
        runs.patience = 120 + 10 * steps * (time.monotonic() - began)
        self.saved = load(checkpoints(self.whole)[1])
        self.cfg = cfg = argparse.Namespace(**self.saved["config"]["train"])
        self.on_cpu = cfg.device == "cpu" or (cfg.device == "auto" and not torch.cuda.is_available())
        self.size = min(cfg.micro_batch_size, cfg.batch_size)
        self.usual = {"steps": steps, "save_every": self.stop, "eval_every": self.stop + 1}
        self.usual["micro_batch_size"] = min(self.size, math.ceil(cfg.batch_size / 2))  # two processes need two
        self.turns = threading.Semaphore(2 if self.on_cpu else 1)
        self.base = pool.submit(self.make, "base")
        self.again = pool.submit(self.make, "again")

    def first_run(self) -> Path:
        """It tells the settings, and whether the fork needs two processes, as a sharded one does."""
        try:
            return self.runs.make("whole", **self.still)
        except Crash:
            self.runs.processes = 2
            with suppress(Crash):
                return self.runs.make("whole_on_two", **self.still)
            raise

    def make(self, name: str, **changes: Any) -> Path:
        with self.turns:
            return self.runs.make(name, **self.usual | changes)

    def rounding(self, run: Path) -> float:
        path = checkpoints(run)[min(checkpoints(run))]
        amp = load(path)["config"]["train"]["amp"]
        has_halves = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights(path).values())
        return ROUNDING * (300 if has_halves or amp.endswith("16") or (amp == "auto" and not self.on_cpu) else 1)

    def noise(self, gaps: Callable[..., list[Gap]]) -> float:
        """How far runs may differ, given how far two identical ones do."""
        return NOISE_MARGIN * max((gap for _, gap, _ in gaps(self.base.result(), self.again.result())), default=0)

    def unless_noisy(self, difference: str) -> str:
        if not difference and self.noise(logged_gaps) > 0.1:
            raise CannotTell("two identical runs differ too much; mend that first")
        return difference

    def compare(self, other: Path, skip: str = "$^", rounds: bool = False) -> str:
        base, in_logs, in_weights = self.base.result(), self.noise(logged_gaps), self.noise(saved_gaps)
        rounding = 0.0
        if rounds or in_logs or in_weights:  # one pair of runs may show less noise than the next
            rounding = self.rounding(base)
            in_weights += ADAM_ROUNDING
        gaps = [gap for gap in logged_gaps(base, other, skip) if gap.size > in_logs + rounding * gap.step]
        gaps += [gap for gap in saved_gaps(base, other, skip) if gap.size > in_weights]
        return self.unless_noisy(earliest(gaps))

    def twice(self) -> str:
        """The same command twice
        a generator that is not seeded, the order of a set, or kernels that are not deterministic. Draw from the global
        generators, sort the set, or call torch.use_deterministic_algorithms(True)."""
        pair = self.base.result(), self.again.result()
        return earliest(logged_gaps(*pair) + saved_gaps(*pair))

    def resumed(self) -> str:
        """Stopped and resumed
        a counter, queue, teacher or generator that is not saved, or a model that is copied after the restore. Make it
        a buffer or name it in `state`, and copy a reference right after the model is built."""
        self.runs.copy(self.base.result(), "resumed", self.stop)
        return self.compare(self.make("resumed"))

    def processes(self) -> str:
        """One process against two
        an edit or a buffer that differs by rank, data that splits itself, or another row's fault. Return the whole
        dataset on each rank, and all-reduce what a rank counts. A loss that gathers from all ranks differs by right."""
        if self.runs.processes > 1 or self.cfg.batch_size < 2:
            raise CannotTell("the fork does not run on one process" if self.runs.processes > 1 else "--batch-size is 1")
        if not self.on_cpu and torch.accelerator.device_count() < 2:
            raise CannotTell("there is only one accelerator; --device cpu compares them")
        keys = " ".join(weights(checkpoints(self.whole)[1]))
        if re.search(r"[._]_?u\b", keys):
            raise CannotTell("spectral norm takes a step in each forward pass of a rank")
        statistics = r"running_|num_batches|^val/" if "running_mean" in keys else "$^"  # each rank has its own
        return self.compare(self.make("two", processes=2), skip=statistics, rounds=True)

    def workers(self) -> str:
        """No workers against two
        a file handle that workers share, a dataset's own generator, an example that is changed in place, or a change
        that never reaches the workers. Open files on first use, draw from the global generators, clone the example,
        or give the dataset a set_step(step)."""
        if "workers" not in self.runs.fields:
            raise CannotTell(f"{self.runs.script} has no workers")
        return self.compare(self.make("workers", workers=2))

    def halves(self) -> str:
        """Whole micro-batches against halves
        a mean over tokens with no "weight" in the output, or a per-example metric beside such a weight. Return
        "weight": the count, or the sum of class weights, and Mean(metric, examples). A loss that compares a batch's
        examples differs by right."""
        if self.size == 1:
            raise CannotTell("a micro-batch of 1 has no halves")
        halves = self.make("halves", **self.still, micro_batch_size=math.ceil(self.size / 2))
        allowed = self.rounding(halves) + self.noise(logged_gaps)
        gaps = [gap for gap in logged_gaps(self.whole, halves) if gap.size > allowed]
        if not gaps:
            return self.unless_noisy("")
        changed = [gap for gap in saved_gaps(self.whole, halves) if gap.size > ROUNDING]
        if changed:
            raise CannotTell(f"the model's state depends on the cut, as BatchNorm's does: {earliest(changed)}")
        # Other draws on the same examples show what is random. After halves, train.py's micro-batches have new numbers.
        in_training = [gap for gap in gaps if not gap.text.startswith("val/")]
        if in_training and "batches" in self.saved and self.is_unchanged(halves, "renumbered", self.cfg.seed, "^val/"):
            return earliest(in_training)
        has_validation = '"val/' in (halves / "metrics.jsonl").read_text("utf-8")
        if has_validation and self.is_unchanged(self.whole, "reseeded", self.cfg.seed + 1, skip="^(?!val/)"):
            return earliest([gap for gap in gaps if gap not in in_training])
        raise CannotTell(
            "they differ, but so do the random draws or the examples; try without dropout and augmentation"
        )

    def is_unchanged(self, source: Path, name: str, seed: int, skip: str) -> bool:
        """Whether step 2 is the first run's, when it is taken in whole micro-batches after step 1 of `source`."""
        path = self.runs.copy(source, name, step=1)
        saved = torch.load(path, "cpu", weights_only=True)
        saved["config"]["train"]["seed"] = seed  # train_minimal.py would refuse another
        torch.save(saved, path)
        with suppress(Crash):
            probe = self.make(name, **self.still, micro_batch_size=self.size, seed=seed)
            return not any(step == 2 and gap > 1e-6 for step, gap, _ in logged_gaps(self.whole, probe, skip))
        return False

    def unwatched(self) -> str:
        """With and without validation and samples
        a validation pass or save_sample that changes an attribute, a cache or a generator that training uses. Change
        such things only `if self.training`."""
        return self.compare(self.make("unwatched", eval_every=0), skip=r"^(?!train/|grad_norm|model\.|ema\.)")


def earliest(gaps: list[Gap]) -> str:
    first = min(gaps, key=lambda gap: gap.step, default=None)
    return f"at step {first.step}, {first.text}" if first else ""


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
    parser = Parser()
    parser.add_argument("--script", default="train.py", help="the script to test, which gets all other flags")
    parser.add_argument("--verify-steps", type=int, default=8, help="steps in each run (default: 8)")
    if not any("epochs" in fields_of(path) for path in ("model.py", "data.py")):  # or it is the model's own flag
        parser.add_argument("--epochs", help="passed over, as --steps is")
    args, flags = parser.parse_known_args()
    if not Path(args.script).is_file() or args.verify_steps < 4 or "RANK" in os.environ:
        parser.error(f"run this with plain python, in the folder of {args.script}, for at least 4 steps")
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    print(f"comparing runs of {args.script}, of up to {args.verify_steps} steps each", flush=True)
    with tempfile.TemporaryDirectory(prefix="verify_") as folder, ThreadPoolExecutor(8) as pool:
        runs = Runs(args.script, flags, Path(folder))
        try:
            each = Experiments(runs, args.verify_steps, pool)
            rows = each.twice, each.resumed, each.processes, each.workers, each.halves, each.unwatched
            jobs = [pool.submit(judge, row) for row in rows]
            each.base.result()  # its crash is no row's
            for job in tqdm(jobs, unit="row", leave=False, disable=None):
                tqdm.write(job.result())
            return int(any(": FAILS: " in job.result() for job in jobs))
        except Crash as crash:
            raise SystemExit(f"error: {crash}") from None
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            runs.is_over.set()


if __name__ == "__main__":
    sys.exit(main())
