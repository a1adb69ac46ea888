"""The programs of release c259f36, and how its answers were recorded.

c259f36/ holds its files as released. The rest was made from a checkout of it, and must never come from newer code:

    PYTHONPATH=tests python tests/released/programs.py CHECKOUT
"""

import ast
import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from harness import Fork, recipes, without_timings

HERE = Path(__file__).parent
RELEASE = HERE / "c259f36"
FLAGS = "--out-dir run --device cpu --steps 8 --batch-size 12 --micro-batch-size 3 --lr 0.05 --warmup-steps 2"
FLAGS += " --log-every 2 --eval-every 2 --save-every 4 --keep 100 --amp off"
SCALED_DOWN = {"step < 1000": "step < 5", "> 1800": "> 0", "< 5.0": "< 1.0", "0.9999": "0.2"}


@dataclass
class Program:
    recipes: tuple[str, ...] = ()
    patch: str = ""
    flags: str = ""
    tolerance: float = 1e-5  # for another CPU or torch; more where half precision rounds


PROGRAMS = {
    "plain": Program(),
    "fp16": Program(flags="--amp fp16 --workers 1", tolerance=3e-3),
    "scheduler": Program(
        ("A penalty", "A torch scheduler", "Unfreezing a part at a given step", "A second EMA", "Perplexity in the log")
    ),
    "muon": Program(("A second optimizer", "Another schedule", "A profiler trace of a few steps"), tolerance=3e-3),
    "skipping": Program(
        (
            "Skipping a step with a large gradient",
            "Validating the live weights",
            "Passing the step to the model",
            "Gradient norms and histograms for each layer",
            "Keeping values of your own",
            "Saving by the clock too",
        ),
    ),
    "stopping": Program(("Early stopping", "The best checkpoint by another metric"), flags="--steps 20 --lr 0"),
    "binding": Program(patch="binding", flags="--patience 2 --val-name dev"),
    "pretrain": Program(patch="pretrain"),
    "gan": Program(patch="gan"),
    "fsdp": Program(patch="fsdp"),
}
RUNS = [(name, processes) for name in PROGRAMS for processes in (0, 2) if processes or name != "fsdp"]
STORED = [("fp16", 2), ("plain", 0), ("gan", 2)]  # these folders are kept, as a kill after step 4 left them


def make_released(fork, name):
    program = PROGRAMS[name]
    fork.base = f"{FLAGS} {program.flags}"
    for path in (RELEASE / "train.py", RELEASE / "sharding.py", HERE / "model.py", HERE / "data.py"):
        shutil.copy(path, fork.folder)
    for title in program.recipes:
        diff = recipes(RELEASE / "recipes.md")[title]
        for old, new in SCALED_DOWN.items():
            diff = diff.replace(old, new)
        fork.apply(diff)
    if program.patch:
        fork.patch(RELEASE / f"{program.patch}.patch")


def numbers_in(value, path=""):
    """Every number of a nested value, by its path."""
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, (dict, list)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: number for name, item in items for key, number in numbers_in(item, f"{path}/{name}").items()}
    return {path: round(value, 7)} if isinstance(value, (int, float)) else {}


def results(fork):
    """A sharded checkpoint holds no weights itself, so there the losses speak for them."""
    last, records = fork.checkpoint(fork.saved_steps()[-1]), fork.records()
    scalars = [{key: value for key, value in r.items() if not isinstance(value, dict)} for r in records]
    return {
        "saved": fork.saved_steps(),
        "best": fork.checkpoint("best")["step"],
        "keys": sorted(records[-1]),
        "weights": numbers_in({part: last[part] for part in ("model", "ema", "slow_ema", "critic") if part in last}),
        "records": numbers_in(without_timings(scalars)),
    }


def arguments(function):
    """As in a definition: `name`, `name=` if it has a default, `*name` and `**name`."""
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(function).parameters.values()
    return [marks.get(p.kind, "") + p.name + "=" * (p.default is not p.empty) for p in parameters]


def released_names(checkout):
    """What train.py defines, what is imported from plumbing, and the classes' members that those files mention."""
    sys.path.insert(0, str(checkout))
    files = [checkout / "train.py", *checkout.glob("docs/*.md"), *checkout.glob("examples/*/*.p[ya]*")]
    text = "".join(path.read_text() for path in files if path.is_file())
    defined = [node.name for node in ast.parse(files[0].read_text()).body if hasattr(node, "name")]
    imports = [("train", ", ".join(defined)), *re.findall(r"from (plumbing[\w.]*) import ([\w, ]+)", text)]
    found = {}
    for module, names in imports:
        for name in names.split(", "):
            found[f"{module}:{name}"] = value = getattr(importlib.import_module(module), name)
            for member, method in vars(value).items() if inspect.isclass(value) else []:
                if inspect.isfunction(method) and re.search(rf"(\.|def ){member}\b", text) and member[0] != "_":
                    found[f"{module}:{name}.{member}"] = method
    del found["plumbing.state:Values"]  # it has no signature to read, and its recipe tests it
    return {name: arguments(value) if callable(value) else None for name, value in sorted(found.items())}


def write_lines(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(checkout):
    answers = {}
    for name, processes in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            make_released(fork := Fork(Path(scratch, "fork")), name)
            shutil.rmtree(fork.folder / "plumbing")
            subprocess.run(["cp", "-r", checkout / "plumbing", checkout / "log_utils.py", fork.folder], check=True)
            fork.train("", processes)
            answers[f"{name}-{processes}"] = results(fork)
            if (name, processes) in STORED:
                fork.go_back_to(4)
                (fork.run_dir / "job.json").unlink()  # it names the machine
                shutil.rmtree(fork.run_dir / "samples")
                shutil.copytree(fork.run_dir, HERE / f"stored/{name}-{processes}")
    write_lines(HERE / "results.json", answers)
    write_lines(HERE / "names.json", released_names(checkout))


if __name__ == "__main__":
    sys.path.remove(str(HERE.resolve()))
    record(Path(sys.argv[1]).resolve())
