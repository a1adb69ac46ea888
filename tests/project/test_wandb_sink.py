"""`--trackers wandb` with only the four files, and what wandb may hear by either route."""

import json
import shutil
import socket
import subprocess
import sys

import pytest

from harness import assert_same_run
from log_utils import HIDDEN


def keep_only_four_files(fork):
    shutil.rmtree(fork.folder / "log_relay")


def test_four_files_send_a_run_of_two_ranks_and_its_resume_to_one_wandb_run(fork, wandb_server):
    keep_only_four_files(fork)
    fork.train("--trackers wandb --project shoes --steps 20 --decay-fraction 0", 2, **wandb_server.env)
    fork.train("--decay-fraction 0", **wandb_server.env)
    rows, records = wandb_server.rows(), fork.records()
    assert [(row["step"], row["train/loss"]) for row in rows] == [(r["step"], r["train/loss"]) for r in records]
    assert ["sample" in row for row in rows] == ["sample" in record for record in records]
    assert rows[-1]["sample"]["path"] in wandb_server.files
    (run,) = wandb_server.runs.values()
    assert (run["project"], run["displayName"], wandb_server.exit_codes) == ("shoes", "run", [0, 0])
    assert not (fork.run_dir / "relay").exists()


def test_a_sink_with_no_key_costs_the_run_nothing(fork, wandb_server, unbroken):
    keep_only_four_files(fork)
    output = fork.train("--trackers wandb", **wandb_server.env | {"WANDB_API_KEY": ""})
    assert output.count("no API key") == 1
    assert_same_run(fork, unbroken())


def test_a_sink_reports_an_error_of_the_loop_and_outlives_wandb(fork, wandb_server):
    source = """
import os, psutil
from log_utils import Mean, wandb_sink
os.mkdir("run")
try:
    with wandb_sink("run", {}) as sink:
        sink({"step": 1, "loss": Mean(2, 3), "sample": "../model.py"})
        1 / 0
except ZeroDivisionError:
    print("raised")
with wandb_sink("run", {}) as sink:
    for helper in psutil.Process().children():
        helper.kill()
        helper.wait()
    for step in range(2, 50):
        sink({"step": step})
print("went on")
"""
    output = fork.python(source, **wandb_server.env)
    assert "raised" in output and "went on" in output and output.count("warning: wandb failed") == 1
    assert [(row["loss"], row.get("sample")) for row in wandb_server.rows()] == [(2, None)]
    assert wandb_server.exit_codes == [1]


def make_repository_with_secrets(fork):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=me", "-c", "user.email=me@example.invalid", *arguments], **options)

    options = {"cwd": fork.folder, "check": True, "capture_output": True}
    git("init")
    git("remote", "add", "origin", "https://me:made-up-remote@remote.invalid/repo.git")
    git("add", "train.py", "model.py")
    git("commit", "-m", "Start")
    fork.append("train.py", "# made-up-diff")


def assert_nothing_leaked(wandb_server):
    assert b"made-up" not in wandb_server.heard and b"remote.invalid" not in wandb_server.heard
    assert not [name for name in wandb_server.files if "diff" in name or name.startswith("code")]


@pytest.mark.parametrize("route", ["sink", "relay"])
def test_wandb_hears_of_no_remote_no_diff_and_no_secret(fork, wandb_server, route):
    if route == "sink":
        keep_only_four_files(fork)
    make_repository_with_secrets(fork)
    fields = ['hf_token: str = __import__("os").environ["MY_TOKEN"]', 'url: str = ""', 'pad_token: str = ""']
    fork.append("data.py", "@dataclass\nclass DataConfig(DataConfig):\n    " + "\n    ".join(fields))
    flags = "--trackers wandb --steps 2 --url https://me:made-up-word@example.invalid --pad-token PAD"
    output = fork.train(flags, **wandb_server.env, MY_TOKEN="made-up-0123456789")

    assert_nothing_leaked(wandb_server)
    (run,) = wandb_server.runs.values()
    data = json.loads(run["config"])["data"]["value"]
    assert (data["hf_token"], data["pad_token"], wandb_server.steps()) == (HIDDEN, "PAD", [2])
    assert f"https://me:{HIDDEN}@example.invalid" in json.loads(wandb_server.files["wandb-metadata.json"])["args"]
    assert "made-up" not in output
    assert not [path for path in fork.run_dir.rglob("*.json") if b"made-up" in path.read_bytes()]


def test_the_secrets_in_an_older_run_stay_there(fork, wandb_server):
    make_repository_with_secrets(fork)
    command = [sys.executable, "train.py", "--hf-token", "made-up"]
    note = {"command": command, "program": str(fork.folder / "train.py"), "host": socket.gethostname(), "exit_code": 0}
    fork.run_dir.mkdir()
    (fork.run_dir / "job.json").write_text(json.dumps(note))
    (fork.run_dir / "config.json").write_text('{"data": {"hf_token": "made-up"}}')
    (fork.run_dir / "metrics.jsonl").write_text('{"step": 1}\n')
    fork.relay("wandb", **wandb_server.env, WANDB_SAVE_CODE="true").finish()
    assert wandb_server.steps() == [1]
    assert_nothing_leaked(wandb_server)
