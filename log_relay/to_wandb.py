"""The tracker for Weights & Biases."""

import html
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from log_relay.files import read_json, read_sample, write_json
from log_relay.jobs import read_job, runs_here
from log_utils import Record, Sink, Statistic, _plain, is_histogram

WANDB_UPLOAD_SECONDS = 60


class StartOver(RuntimeError):
    """The tracker has none of what it was sent, so the relay sends the whole log again."""


class TryAgain(ConnectionError):
    """The tracker's own helper process has died, so the relay opens the tracker once more."""


def wandb_destination() -> str:
    """The ledger's name. What wandb took while offline or disabled, its server still lacks."""
    import wandb

    mode = wandb.setup().settings.mode
    return "wandb" if mode == "online" else f"wandb-{mode}"


def _wandb_job_settings(job: Record) -> Record:
    """wandb describes the process that calls it, unless it is told of another."""
    if not job:
        return {}
    program = Path(job["program"])
    settings = {
        "program": str(program),
        "program_abspath": str(program),
        "program_relpath": os.path.relpath(program) if program.is_relative_to(Path.cwd()) else program.name,
        "x_executable": job["command"][0],
        "host": os.environ.get("WANDB_HOST") or job["host"],
        "x_disable_machine_info": not runs_here(job),
    }
    if runs_here(job) and job["exit_code"] is None:
        return settings | {"x_stats_pid": job["pid"]}
    return settings | {"x_disable_stats": True}


def _open_wandb_run(run_dir: Path, config: Record) -> Any:
    import wandb

    identity_file = run_dir / "wandb_run.json"
    known = read_json(identity_file)
    if known.get("entity") == known.get("project") == "dummy":  # an older relay kept this from a disabled run
        identity_file.unlink()
        raise StartOver("wandb was disabled when this run was sent")
    env = os.environ.get
    run_id = env("WANDB_RUN_ID") or known.get("id")
    project = config.get("train", {}).get("project") or env("WANDB_PROJECT") or known.get("project")
    has_name = known.get("id") or env("WANDB_SWEEP_ID")
    job = read_job(run_dir)
    own_argv = sys.argv
    if job:
        sys.argv = job["command"][1:]  # wandb has no setting for the arguments
    try:
        run = wandb.init(
            id=run_id,
            entity=env("WANDB_ENTITY") or known.get("entity") or None,
            project=project or None,
            name=env("WANDB_NAME") or (None if has_name else run_dir.name),
            dir=run_dir,
            config=config,
            resume="allow",
            settings=wandb.Settings(
                console="off", finish_timeout=WANDB_UPLOAD_SECONDS, stop_fn=lambda: None, **_wandb_job_settings(job)
            ),
        )
    except wandb.Error as error:
        if "previously created and deleted" not in str(error):
            raise
        if run_id != known.get("id"):
            raise RuntimeError(f"the wandb run {run_id} was deleted; unset WANDB_RUN_ID, or change it") from error
        write_json(identity_file, known | {"id": None})
        raise StartOver(f"the wandb run {run_id} was deleted") from error
    finally:
        sys.argv = own_argv
    write_json(identity_file, {"id": run.id, "entity": run.entity, "project": run.project})
    return run


def _finish_wandb_run(run: Any, exit_code: int) -> None:
    """Raises unless all is delivered. finish() only warns of a timeout or a refusal."""
    import wandb

    client_log = Path(run.settings.log_internal)
    started = time.monotonic()
    try:
        run.finish(exit_code=exit_code)
    except ConnectionError as error:  # as when a scheduler signals every process of a job
        with suppress(ConnectionError):
            wandb.teardown()
        raise TryAgain("wandb-core has died") from error
    if time.monotonic() - started >= WANDB_UPLOAD_SECONDS:
        raise TimeoutError(f"the upload did not end within {WANDB_UPLOAD_SECONDS} s")
    with suppress(FileNotFoundError), client_log.open("rb") as lines:
        if any(b"filestream: fatal error" in line for line in lines):
            raise RuntimeError(f"the server refused the upload; see {client_log}")


def _is_summed_up(record: Record, summary: Record) -> bool:
    """Whether the server has this record already, by its summary of the last rows."""
    if not all(isinstance(record.get(key), (int, float)) and key in summary for key in ("step", "time")):
        return False
    if (record["step"], record["time"]) == (summary["step"], summary["time"]):  # a step may have several records
        has_keys = all(key in summary for key, value in record.items() if value is not None)
        numbers = [key for key, value in record.items() if isinstance(value, (int, float))]
        return has_keys and all(summary[key] == record[key] for key in numbers)
    return record["step"] <= summary["step"] and record["time"] <= summary["time"]


@contextmanager
def wandb_tracker(run_dir: Path, config: Record) -> Iterator[Sink]:
    """Sends records to Weights & Biases. One folder is one wandb run, however often it resumes."""
    import wandb

    mode = wandb.setup().settings.mode
    if mode == "disabled":  # such a run has a made-up identity, which must not be kept
        yield lambda record: None
        return
    needs_key = mode == "online" and wandb.run is None  # login() fails once a run is open, even a dead one
    if needs_key and not wandb.login(prompt=False, verify=False):
        raise RuntimeError("no API key; run `wandb login` or set WANDB_API_KEY")
    run = _open_wandb_run(run_dir, config)
    # wandb drops a row whose own step does not rise, so ours is a metric and the charts' axis.
    run.define_metric("*", step_metric="step")
    next_row = 0
    arrived = {}
    if run.resumed:
        run.log({}, commit=False)  # run.step reads 0 until something is logged
        next_row = run.step
        # After a kill, the server has rows that the ledger lacks. Its summary names the last, unless it is ahead.
        arrived = dict(run.summary) if run.summary.get("_step", next_row) < next_row else {}

    def media(path: Path) -> Any:
        kinds = {
            wandb.Image: (".png", ".jpg", ".jpeg"),
            wandb.Video: (".gif", ".mp4", ".webm"),
            wandb.Audio: (".wav", ".mp3", ".flac"),
        }
        for kind, suffixes in kinds.items():
            if path.suffix.lower() in suffixes:
                return kind(str(path))
        if path.suffix.lower() in (".txt", ".md"):
            return wandb.Html(f"<pre>{html.escape(path.read_text('utf-8', 'replace'))}</pre>")
        return path.name

    def for_wandb(value: Any) -> Any:
        if isinstance(value, Statistic):  # a loop may use this as its own sink
            value = _plain(value)
        if not is_histogram(value):
            return value
        return wandb.Histogram(np_histogram=(value["counts"], value["edges"])) if value["counts"] else None

    def send(record: Record) -> None:
        nonlocal next_row
        if _is_summed_up(record, arrived):
            return
        record = {key: for_wandb(value) for key, value in record.items()}
        if isinstance(record.get("sample"), str):
            record["sample"] = read_sample(media, record["sample"])
        if isinstance(record.get("time"), (int, float)) and record["time"] > 1e9:  # a date, and not a duration
            record.setdefault("_timestamp", record["time"])
        row = max(next_row, record["step"])
        run.log(record, step=row, commit=True)
        next_row = row + 1

    exit_code = 1
    try:
        yield send
        exit_code = read_job(run_dir).get("exit_code") or 0
    finally:
        _finish_wandb_run(run, exit_code)
