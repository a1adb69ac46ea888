"""Records the runs of this folder, and expected.json. Give it a checkout of 7640707, and never newer code.

python tests/project/stored/7640707/record.py CHECKOUT
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
SCRATCH = Path("/tmp/stored-runs")  # a checkpoint's "origin" names it
FLAGS = "--out-dir run --device cpu --steps 8 --batch-size 12 --micro-batch-size 3 --lr 0.05 --warmup-steps 2"
FLAGS += " --log-every 1 --eval-every 2 --save-every 4 --amp off"

# Diffs, in the form of docs/recipes.md
STOP = """\
+                if step == 4:
+                    plumbing.stop_run("that is enough")
                 checkpoints.save_if_best(record, lowest="val/loss")
"""
PLATEAU = """\
+        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)
+        state["plateau"] = plateau
         checkpoints = plumbing.Checkpoints(run, state)
@@
+                plateau.step(record["val/loss"])
                 checkpoints.save_if_best(record, lowest="val/loss")
"""
KILL_IN_STEP_7 = """\
+            if step == 7 and run.rank == 0:
+                run.writer.wait()
+                __import__("signal").raise_signal(9)
             lr = optimizer.param_groups[0]["lr"]
"""
KILL_IN_VALIDATION_4 = """\
         for micro in batches.validation():
+            if step == 4:
+                run.writer.wait()
+                __import__("signal").raise_signal(9)
"""
KILL_MINIMAL_IN_STEP_7 = """\
+        if step == 7:
+            __import__("signal").raise_signal(9)
         model.zero_grad()
"""


@dataclass
class Run:
    flags: str = ""
    processes: int = 0  # 0: plain python
    script: str = "train.py"
    recipes: tuple[str, ...] = ()
    edit: str = ""
    ending: str = KILL_IN_STEP_7  # an edit that only the first job has


RUNS = {
    "minimal": Run(script="train_minimal.py", ending=KILL_MINIMAL_IN_STEP_7),
    "frozen": Run("--frozen --save-frozen=false --init-from init.pt"),
    "by_rank": Run("--optimizer by_rank", processes=2),
    "stopped": Run(ending=STOP),
    "stream": Run("--stream"),
    "bfloat16": Run("--bfloat16 --optimizer adam"),
    "recipes": Run(recipes=("A torch scheduler", "Keeping values of your own")),
    "plateau_in_validation": Run(edit=PLATEAU, ending=KILL_IN_VALIDATION_4),
    "plateau_later": Run(edit=PLATEAU),
    "fp16": Run("--amp fp16 --tokens"),
}


def edited(source, diff):
    for hunk in filter(None, diff.split("@@\n")):
        old = "".join(line[1:] for line in hunk.splitlines(True) if line[0] != "+")
        new = "".join(line[1:] for line in hunk.splitlines(True) if line[0] != "-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def recipe(checkout, title):
    page = (checkout / "docs/recipes.md").read_text()
    return re.search(rf"## {title}\n.*?```diff\n(.*?)```", page, re.DOTALL)[1]


def train(checkout, run, ending=""):
    source = (checkout / run.script).read_text()
    for diff in [*(recipe(checkout, title) for title in run.recipes), run.edit, ending]:
        source = edited(source, diff)
    (SCRATCH / run.script).write_text(source)
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={run.processes}"]
    command = [sys.executable, *(torchrun if run.processes else []), run.script, *FLAGS.split(), *run.flags.split()]
    is_killed = "raise_signal" in ending
    job = subprocess.run(command, cwd=SCRATCH, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert (job.returncode != 0) == is_killed


def take_results():
    """Of the finished run in the scratch folder, which it then removes."""
    folder = SCRATCH / "run"
    last = torch.load(folder / "checkpoints/step_00000008.pt", weights_only=True)
    results = {part: {name: weight.tolist() for name, weight in last[part].items()} for part in ("model", "ema")}
    results |= {part: last[part] for part in ("recent", "scaler") if last.get(part)}
    if (folder / "checkpoints/best.pt").exists():
        results["best"] = torch.load(folder / "checkpoints/best.pt", weights_only=True)["step"]
    results["records"] = [
        {key: value for key, value in json.loads(line).items() if key != "time" and not key.startswith("perf/")}
        for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]
    shutil.rmtree(folder)
    return results


def record(checkout, name, run):
    train(checkout, run, run.ending)
    shutil.rmtree(HERE / name, ignore_errors=True)
    shutil.copytree(SCRATCH / "run", HERE / name, ignore=shutil.ignore_patterns("job.json", "jobs"))
    (SCRATCH / "run/stopped.json").unlink(missing_ok=True)
    train(checkout, run)
    resumed = take_results()
    train(checkout, run)
    assert resumed == take_results(), f"{name} does not resume to the results of an unbroken run"
    return {"flags": f"{FLAGS} {run.flags}".strip(), "processes": run.processes} | resumed


def main(checkout):
    SCRATCH.mkdir()
    for package in ("plumbing", "log_relay"):
        shutil.copytree(checkout / package, SCRATCH / package)
    for path in (checkout / "log_utils.py", HERE / "model.py", HERE / "data.py"):
        shutil.copy(path, SCRATCH)

    train(checkout, Run("--seed 1 --out-dir first"))
    for folder in (SCRATCH, HERE):
        shutil.copy(SCRATCH / "first/checkpoints/step_00000008.pt", folder / "init.pt")

    lines = [f'"{name}": {json.dumps(record(checkout, name, run))}' for name, run in RUNS.items()]
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
