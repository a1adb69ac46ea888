"""The tracker for Weights & Biases. To log_utils' own sink it adds proof of delivery, and the job's description."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from log_relay.jobs import read_job, runs_here
from log_utils import Record, Sink, open_wandb_run, wandb_row

WANDB_UPLOAD_SECONDS = 60


@contextmanager
def wandb_tracker(run_dir: Path, config: Record) -> Iterator[Sink]:
    """Sends records to Weights & Biases. One folder is one wandb run, however often it resumes."""
    job = read_job(run_dir)
    command = job["command"][1:] if job else sys.argv
    settings = _describe(job) if job else {}
    run = open_wandb_run(run_dir, config, command, finish_timeout=WANDB_UPLOAD_SECONDS, **settings)
    if run.disabled:
        yield lambda record: None
        return
    next_row = 0
    arrived = {}
    if run.resumed:
        run.log({}, commit=False)  # run.step reads 0 until something is logged
        next_row = run.step
        # After a kill, the server has rows that the ledger lacks. Its summary names the last, unless it is ahead.
        arrived = dict(run.summary) if run.summary.get("_step", next_row) < next_row else {}

    def send(record: Record) -> None:
        nonlocal next_row
        if _is_summed_up(record, arrived):
            return
        row = wandb_row(run_dir, record)
        if isinstance(row.get("time"), (int, float)) and row["time"] > 1e9:  # a date, and not a duration
            row.setdefault("_timestamp", row["time"])
        next_row = max(next_row, row["step"])  # wandb drops a row whose own step does not rise
        run.log(row, step=next_row, commit=True)
        next_row += 1

    exit_code = 1
    try:
        yield send
        exit_code = read_job(run_dir).get("exit_code") or 0
    finally:
        _finish(run, exit_code)


def wandb_destination() -> str:
    """The ledger's name. What wandb took while offline or disabled, its server still lacks."""
    import wandb

    mode = wandb.setup().settings.mode
    return "wandb" if mode == "online" else f"wandb-{mode}"


def _describe(job: Record) -> Record:
    """wandb describes the process that calls it, unless these settings tell it of another."""
    settings = {
        "program": job["program"],
        "program_abspath": job["program"],
        "program_relpath": Path(job["program"]).name,
        "x_executable": job["command"][0],
        "host": os.environ.get("WANDB_HOST") or job["host"],
        "x_disable_machine_info": not runs_here(job),
    }
    if runs_here(job) and job["exit_code"] is None:
        return settings | {"x_stats_pid": job["pid"]}
    return settings | {"x_disable_stats": True}


def _is_summed_up(record: Record, summary: Record) -> bool:
    """Whether the server has this record already, by its summary of the last rows."""
    if not all(isinstance(record.get(key), (int, float)) and key in summary for key in ("step", "time")):
        return False
    if (record["step"], record["time"]) == (summary["step"], summary["time"]):  # a step may have several records
        has_keys = all(key in summary for key, value in record.items() if value is not None)
        numbers = [key for key, value in record.items() if isinstance(value, (int, float))]
        return has_keys and all(summary[key] == record[key] for key in numbers)
    return record["step"] <= summary["step"] and record["time"] <= summary["time"]


def _finish(run: Any, exit_code: int) -> None:
    """Raises unless all is delivered. finish() only warns of a timeout or a refusal."""
    import wandb

    client_log = Path(run.settings.log_internal)
    started = time.monotonic()
    try:
        run.finish(exit_code=exit_code)
    except ConnectionError:  # wandb's helper process has died; after a teardown, the next run starts another
        with suppress(ConnectionError):
            wandb.teardown()
        raise
    if time.monotonic() - started >= WANDB_UPLOAD_SECONDS:
        raise TimeoutError(f"the upload did not end within {WANDB_UPLOAD_SECONDS} s")
    with suppress(FileNotFoundError), client_log.open("rb") as lines:
        if any(b"filestream: fatal error" in line for line in lines):
            raise RuntimeError(f"the server refused the upload; see {client_log}")
