"""The run's folder at a job's start: clearing others' files, going back to a checkpoint's step, and noting the job."""

import itertools
import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import __version__ as torch_version

from log_relay.files import CONFIG_FILE, JOB_FILE, rewind_metrics
from log_utils import METRICS_FILE, Record
from plumbing.job.console import fail, say
from plumbing.job.flags import SECTION_NAMES, flag_name, is_due
from plumbing.job.folder import STOP_FILE, free_name, read_json, set_aside, write_json
from plumbing.saving.best import BEST
from plumbing.saving.files import list_checkpoints
from plumbing.saving.start import MOVED_FILE

# Names a saved step until all that follows from its evaluation is on disk too. A resume then evaluates it again.
UNSETTLED_FILE = "unsettled"
OUR_NAMES = [CONFIG_FILE, METRICS_FILE, "metrics.abandoned.jsonl", JOB_FILE, STOP_FILE, UNSETTLED_FILE, MOVED_FILE]
OUR_NAMES += ["wandb_run.json", "samples/step_*", "checkpoints/*.partial"]


def set_aside_foreign_files(out_dir: Path, step: int) -> None:
    config = out_dir / CONFIG_FILE
    if {*SECTION_NAMES, "torch_version"} <= read_json(config).keys():
        return
    for path in [path for name in ([CONFIG_FILE] if step else OUR_NAMES) for path in out_dir.glob(name)]:
        aside = set_aside(path, path.suffix + ".before")
        say(f"{path} is not from a run of train.py, which needs that name; it is now {aside}")


def save_origin_from_the_run(out_dir: Path, origin: list[Record]) -> None:
    """A run that starts over from its own best.pt is about to write another. The same command must still find it."""
    best = (out_dir / BEST).resolve()
    if origin and origin[-1]["path"] == str(best):
        origin[-1]["path"] = str(free_name(best.with_suffix(".abandoned")))
        write_json(out_dir / MOVED_FILE, {"from": str(best), "to": origin[-1]["path"]})
        say(f"{out_dir / BEST}, which this run starts from, is now {best.replace(origin[-1]['path'])}")


def set_aside_later_files(out_dir: Path, step: int) -> None:
    folder = out_dir / "checkpoints"
    folder.mkdir(exist_ok=True)
    for partial in folder.glob("*.pt.partial"):
        partial.unlink()
    for number, path in list_checkpoints(out_dir).items():
        if number > step:
            set_aside(path, ".damaged")  # or pruning would count it as recent


def rewind_log(out_dir: Path, cfg: Any, step: int, is_unsettled: bool = False) -> bool:
    """Cuts the log back to `step`. True if that step has yet to be evaluated or recorded."""
    last = rewind_metrics(out_dir, step)
    is_unevaluated = is_due(cfg, step, cfg.eval_every) and "perf/eval_seconds" not in last
    is_owed = step > 0 and (last.get("step") != step or is_unevaluated or is_unsettled)
    if is_owed:
        rewind_metrics(out_dir, step - 1)
    return is_owed


def reason_for_stop(out_dir: Path, step: int) -> str:
    """Why stop_run ended the run at this step, if it did. A stop at another step was never saved, or is undone."""
    path = out_dir / STOP_FILE
    if not path.exists():
        return ""
    note = read_json(path)
    if not {"step", "reason"} <= note.keys():
        fail(f"{path} is damaged; delete it to train on")
    if note["step"] == step:
        return note["reason"]
    path.unlink()
    return ""


def write_config(out_dir: Path, config: Record) -> None:
    write_json(out_dir / CONFIG_FILE, config | {"git_commit": git_commit(), "torch_version": torch_version})


def git_commit() -> str | None:
    with suppress(OSError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or None
    return None


def note_job(out_dir: Path, step: int, sources: dict[str, bytes], now: Record, then: Record) -> None:
    """Keeps the code and the changed flags in jobs/N, and says which files differ from the job before."""
    number = next(number for number in itertools.count(1) if not (out_dir / f"jobs/{number}").exists())
    before = {path.name: path.read_bytes() for path in out_dir.glob(f"jobs/{number - 1}/*.py")}
    edited = sorted(name for name in before | sources if before.get(name) != sources.get(name))
    if step and before and edited:
        say(f"the code differs from that in {out_dir / f'jobs/{number - 1}'}: {', '.join(edited)}")
    folder = out_dir / f"jobs/{number}"
    folder.mkdir(parents=True)
    for name, content in sources.items():
        (folder / name).write_bytes(content)
    changed = {
        flag_name(name): {"from": old, "to": now[section].get(name)}
        for section, settings in (then if step else {}).items()
        for name, old in settings.items()
        if json.dumps(old) != json.dumps(now[section].get(name))
    }
    write_json(folder / "flags.json", {"step": step, "changed": changed})
