"""The settings in TensorBoard's table of hparams, as its real server gives them."""

import json
import sys
import urllib.request
from contextlib import suppress

import pytest

from harness import append_records, free_port

EVERY_STATUS = ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_RUNNING"]


def served_rows(fork, is_loaded, load_fast="auto", columns=()):
    """The table's rows by name, once `is_loaded` holds for their metrics."""
    port = free_port()
    options = ["--logdir", "runs", "--host", "127.0.0.1", "--port", port, "--load_fast", load_fast]
    server = fork.spawn(sys.executable, "-m", "tensorboard.main", *options, literal=True)
    url = f"http://127.0.0.1:{port}/data/plugin/hparams/session_groups"
    query = json.dumps({"allowedStatuses": EVERY_STATUS, "sliceSize": 100, "colParams": columns}).encode()
    request = urllib.request.Request(url, query, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    rows = {}

    def ask():
        with suppress(OSError), opener.open(request) as response:
            rows.clear()
            for group in json.load(response).get("sessionGroups", []):
                metrics = {each["name"]["tag"]: each["value"] for each in group["metricValues"]}
                rows[group["name"].removesuffix("/tensorboard")] = group["hparams"], metrics
        return is_loaded({name: metrics for name, (_, metrics) in rows.items()})

    server.wait_until(ask)
    server.kill()
    return rows


def test_the_table_has_each_run_with_its_latest_flags_and_metrics(fork):
    fork.train("--out-dir runs/slow --lr 0.01 --steps 10 --trackers tensorboard")
    fork.train("--out-dir runs/fast --lr 0.1 --steps 10 --decay-fraction 0 --trackers tensorboard")
    fork.train("--out-dir runs/fast --lr 0.2 --steps 20")
    losses = {name: pytest.approx(fork.records(f"runs/{name}")[-1]["val/loss"]) for name in ("slow", "fast")}

    def has_the_last_losses(metrics):
        return {name: each.get("val/loss") for name, each in metrics.items()} == losses

    for load_fast in ("auto", "false"):
        rows = served_rows(fork, has_the_last_losses, load_fast)
        flags = {name: [hparams[flag] for flag in ("lr", "steps", "amp")] for name, (hparams, _) in rows.items()}
        assert flags == {"slow": [0.01, 10, "off"], "fast": [0.2, 20, "off"]}


def test_any_setting_fits_and_no_secret_is_written(fork):
    shared = {"api_key": "hunter2hunter2", "url": "https://me:hunter2@host/x", "sizes": [2, 3], "adam": True}
    for name, micro in (("a", 8), ("b", None), ("c", 4)):
        run_dir = fork.folder / "runs" / name
        run_dir.parent.mkdir(exist_ok=True)
        append_records(run_dir, [1])
        config = {"train": {"micro": micro, "clip": float("inf")}, "model": shared, "git_commit": "abc"}
        (run_dir / "config.json").write_text(json.dumps(config))
        fork.spawn(sys.executable, "log_utils.py", "relay", run_dir, "--to", "tensorboard", literal=True).finish()

    by_micro = [{"hparam": "micro", "order": "ORDER_ASC"}]
    rows = served_rows(fork, lambda metrics: list(metrics.values()) == [{"loss": 1}] * 3, columns=by_micro)
    assert list(rows) == ["c", "a", "b"]
    hidden = {"api_key": "<hidden>", "url": "https://me:<hidden>@host/x"}
    assert rows["a"][0] == hidden | {"micro": 8, "sizes": "[2, 3]", "adam": True, "git_commit": "abc"}
    assert not any(b"hunter2" in path.read_bytes() for path in fork.folder.glob("runs/*/tensorboard/*"))
