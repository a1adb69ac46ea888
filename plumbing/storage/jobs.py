"""What each job leaves in the run's folder as it starts: its settings, its code and the first weights."""

import itertools
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from log_utils import Record
from plumbing.messages import say
from plumbing.settings.settling import changed_settings
from plumbing.storage.files import atomic_write, set_aside, write_json


def note_job(run_dir: Path, config: Record, saved: Record, sources: dict[Path, bytes]) -> None:
    """`sources` are the files that define the settings, with the script first."""
    commit = None
    with suppress(OSError):
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(describe, cwd=next(iter(sources)).parent, capture_output=True, text=True).stdout.strip()
    versions = {"git_commit": commit or None, "torch_version": torch.__version__}
    write_json(run_dir / "config.json", config | versions)
    first_weights = run_dir / "checkpoints/first_weights.pt"
    if not saved["step"] and first_weights.exists():
        set_aside(first_weights, ".abandoned")  # an abandoned best.pt may rest on them
    if saved.get("first_weights") and not first_weights.exists():
        with atomic_write(first_weights) as file:  # the run that they came from may prune them
            torch.save(saved["first_weights"], file)
    job = next(path for path in (run_dir / f"jobs/{n}" for n in itertools.count(1)) if not path.exists())
    write_json(job / "flags.json", {"step": saved["step"], "changed": changed_settings(saved["config"], config)})
    for path, source in sources.items():
        (job / path.name).write_bytes(source)
    say(f"the run is in {run_dir}; the same command resumes it, with --out-dir {shlex.quote(str(run_dir))}")


def say_changed_code(run_dir: Path, sources: dict[Path, bytes]) -> None:
    jobs = [job for job in run_dir.glob("jobs/*") if job.name.isdecimal()]
    if not jobs:
        return
    last_job = max(jobs, key=lambda job: int(job.name))
    for path, source in sources.items():
        before = last_job / path.name
        if before.is_file() and before.read_bytes() != source:
            say(f"{path.name} has changed since the last job, whose copy is {before}")
