"""--trackers examples.trackers.mlflow_tracker:track, after `pip install mlflow`.

It writes to MLFLOW_TRACKING_URI, or else to mlflow.db in the run's folder.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow

from log_relay import read_job
from log_utils import hide_secrets


def clean(key: str) -> str:
    """MLflow refuses most punctuation, and empty parts between slashes."""
    return "/".join(re.sub(r"[^\w\- ]", "_", part) for part in key.split("/") if part)


@contextmanager
def track(run_dir: Path, config: dict[str, Any]) -> Iterator[Callable[[dict[str, Any]], None]]:
    config = hide_secrets(config)
    uri, project = os.environ.get("MLFLOW_TRACKING_URI"), config.get("train", {}).get("project") or "train"
    mlflow.set_tracking_uri(uri or f"sqlite:///{run_dir / 'mlflow.db'}")
    if not mlflow.get_experiment_by_name(project):
        mlflow.create_experiment(project, None if uri else (run_dir / "mlflow_artifacts").as_uri())
    mlflow.set_experiment(project)
    id_file = run_dir / "mlflow_run_id"

    def send(record: dict[str, Any]) -> None:
        step = record.pop("step")
        when = int(1000 * (record.pop("time", None) or time.time()))
        numbers = {clean(key): value for key, value in record.items() if isinstance(value, (int, float))}
        mlflow.log_metrics(numbers, step, timestamp=when, synchronous=True)
        if "sample" in record:
            mlflow.log_artifact(record["sample"], "samples")

    with mlflow.start_run(id_file.read_text() if id_file.exists() else None, run_name=run_dir.name) as run:
        if not id_file.exists():  # a parameter cannot change, so later settings reach config.json alone
            id_file.write_text(run.info.run_id)
            mlflow.log_params({f"{s}.{k}": v for s in ("train", "model", "data") for k, v in config.get(s, {}).items()})
        mlflow.log_dict(config, "config.json")
        yield send
    if exit_code := read_job(run_dir).get("exit_code"):
        mlflow.MlflowClient().set_terminated(run.info.run_id, "KILLED" if exit_code > 128 else "FAILED")
