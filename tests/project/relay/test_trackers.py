"""The built-in trackers with their real packages. Every test reads back what arrived."""

import json
import shutil
import signal
import sys
import wave

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_relay import release, start_job

from harness import ROOT, append_records, assert_same_run
from log_utils import histogram, rewind_log

TEXT = "<b>é</b> *x*"
EAGER = {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1"}  # a fraction gives the default of 15 s


def read_events(fork):
    return EventAccumulator(str(fork.run_dir / "tensorboard"), {"scalars": 0, "images": 0, "tensors": 0}).Reload()


def append_samples(run_dir):
    run_dir.mkdir()
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    frames[0].save(run_dir / "1.png")
    frames[0].save(run_dir / "2.gif", save_all=True, append_images=frames[1:])
    (run_dir / "3.txt").write_text(TEXT, encoding="utf-8")
    with wave.open(str(run_dir / "4.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    (run_dir / "5.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    for path in sorted(run_dir.iterdir()):
        append_records(run_dir, [int(path.stem)], sample=path.name)


def test_both_follow_a_run_of_two_ranks_and_its_resume(fork, wandb_server):
    env = wandb_server.env | {"WANDB_ENTITY": "lab", "WANDB_NAME": "first", "WANDB_RUN_GROUP": "many"}
    fork.train("--trackers wandb,tensorboard --project shoes --steps 20 --decay-fraction 0", 2, **env)
    fork.train("--decay-fraction 0.2", **wandb_server.env)
    losses = [(record["step"], record["train/loss"]) for record in fork.records()]
    assert [(row["step"], row["train/loss"]) for row in wandb_server.rows()] == losses
    assert all(row["_step"] == row["step"] for row in wandb_server.rows())
    (run,) = wandb_server.runs.values()
    assert [run[key] for key in ("entity", "project", "displayName", "groupName")] == ["lab", "shoes", "first", "many"]
    assert json.loads(run["config"])["train"]["value"]["steps"] == 30
    events = read_events(fork)
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == [
        (n, pytest.approx(v)) for n, v in losses
    ]
    assert b'"steps": 30' in events.Tensors("config")[-1].tensor_proto.string_val[0]


def test_samples_and_histograms_arrive_and_then_redone_steps_from_a_moved_folder(fork, wandb_server):
    append_samples(fork.run_dir)
    (fork.run_dir / "6.png").write_text("not a picture")
    append_records(fork.run_dir, [6], sample="6.png")
    values = np.random.default_rng(0).normal(size=1000)
    append_records(fork.run_dir, [7], weights=histogram(values), empty=histogram([np.nan]))
    start_job(fork, "", "log(20); log(30); wait()").kill()
    sweep = {"WANDB_SWEEP_ID": "s1", "WANDB_RUN_ID": "trial7", "WANDB_PROJECT": "swept"}
    output = fork.relay(
        "wandb,tensorboard", **wandb_server.env, **sweep, WANDB_X_STATS_SAMPLING_INTERVAL="0.1"
    ).finish()
    assert all("6.png" in line for line in output.splitlines() if line.startswith("warning"))
    rows, events = wandb_server.rows(), read_events(fork)

    samples = [row["sample"] for row in rows[:5]]
    assert [s["_type"] for s in samples] == ["image-file", "video-file", "html-file", "audio-file", "video-file"]
    assert wandb_server.files[samples[1]["path"]] == (fork.run_dir / "2.gif").read_bytes()
    assert "&lt;b&gt;é&lt;/b&gt; *x*" in wandb_server.files[samples[2]["path"]].decode()
    assert [image.encoded_image_string[:4] for image in events.Images("sample")[:2]] == [b"\x89PNG", b"GIF8"]
    assert events.Tensors("sample")[0].tensor_proto.string_val[0].decode() == f"    {TEXT}"

    counts, edges = np.histogram(values, 64)
    assert rows[6]["weights"] == {"_type": "histogram", "values": counts.tolist(), "bins": pytest.approx(edges)}
    assert events.Tags()["histograms"] == ["weights"]
    bars = events.Histograms("weights")[0].histogram_value
    assert bars.bucket == counts.tolist()
    assert [bars.min, *bars.bucket_limit] == pytest.approx(edges)

    fork.run_dir.rename(fork.folder / "old")
    shutil.copytree(fork.folder / "old", fork.run_dir)
    rewind_log(fork.run_dir, 7)
    append_records(fork.run_dir, [20, 30, 40], loss=0)
    start_job(fork, "").finish()
    fork.relay("wandb,tensorboard", **wandb_server.env).finish()
    kept, redone = [(n, n) for n in range(1, 8)], [(20, 0), (30, 0), (40, 0)]
    assert [(row["step"], row["loss"]) for row in wandb_server.rows()] == [*kept, (20, 20), (30, 30), *redone]
    assert [(event.step, event.value) for event in read_events(fork).Scalars("loss")] == kept + redone

    # The sweep decided the id and the project. Each job had ended, so wandb has its outcome and no system metrics.
    assert [(name, run["sweep"], run["project"]) for name, run in wandb_server.runs.items()] == [
        ("trial7", "s1", "swept")
    ]
    assert (wandb_server.exit_codes, wandb_server.system_metrics) == ([128 + signal.SIGKILL, 0], [])


def test_a_refused_and_then_a_killed_relay_neither_skip_nor_repeat(fork, wandb_server):
    append_records(fork.run_dir, [1, 2], time=4)
    append_records(fork.run_dir, [3], time=5)
    wandb_server.refusing = True
    assert "the server refused the upload" in fork.relay("wandb", **wandb_server.env).finish(None)
    wandb_server.refusing = False
    relay = fork.relay("wandb,tensorboard", "--follow", **wandb_server.env, **EAGER)
    relay.wait_until(lambda: wandb_server.steps() == [1, 2, 3])
    wandb_server.down = True
    append_records(fork.run_dir, [3], time=5, val=2)  # of this step, the server has only the first record
    append_records(fork.run_dir, [4])
    relay.wait_until(lambda: len(read_events(fork).scalars.Keys()) and len(read_events(fork).Scalars("loss")) == 5)
    relay.kill()
    wandb_server.down = False
    fork.relay("wandb,tensorboard", **wandb_server.env).finish()
    assert wandb_server.steps() == [event.step for event in read_events(fork).Scalars("loss")] == [1, 2, 3, 3, 4]
    assert [row.get("val") for row in wandb_server.rows()] == [None, None, None, 2, None]


def test_offline_wandb_is_stored_and_does_not_count_as_delivered(fork, wandb_server):
    append_records(fork.run_dir, [1, 2])
    fork.relay("wandb").finish()
    fork.relay("wandb").finish()
    (stored,) = fork.run_dir.glob("wandb/offline-run-*/*.wandb")
    history = fork.spawn(sys.executable, "-m", "wandb", "leet", "history", stored, "--keys", "loss").finish()
    assert [row["loss"] for row in json.loads(history)["rows"]] == [1, 2]
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == [1, 2]


@pytest.mark.parametrize("trouble", ["no key", "down", "goes down"])
def test_wandb_in_trouble_costs_nothing(fork, wandb_server, unbroken, trouble):
    fork.edit("log_relay/relay.py", "EXIT_WAIT_SECONDS = 20", f"EXIT_WAIT_SECONDS = {20 if trouble == 'no key' else 3}")
    wandb_server.down = trouble == "down"
    env = wandb_server.env | EAGER
    if trouble == "no key":
        del env["WANDB_API_KEY"]
    job = fork.start("--trackers wandb", **env, FAULT=f"wait:{7 if trouble == 'goes down' else 0}:0")
    if trouble == "goes down":
        job.wait_until(lambda: wandb_server.steps() == [2, 4, 5, 6])
        wandb_server.down = True
        (fork.folder / "waiting").unlink()
    output = job.finish()
    assert output.count("relay " + str(fork.run_dir) + " --to wandb") == 1
    assert ("no API key" in output) == (trouble == "no key")
    assert_same_run(fork, unbroken())
    wandb_server.down = False
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == [record["step"] for record in fork.records()]


def test_an_upload_that_times_out_is_not_taken_for_delivered(fork, wandb_server):
    fork.edit("log_relay/to_wandb.py", "WANDB_UPLOAD_SECONDS = 60", "WANDB_UPLOAD_SECONDS = 1")
    append_records(fork.run_dir, [1])
    relay = fork.relay("wandb", "--follow", **wandb_server.env, **EAGER)
    relay.wait_until(wandb_server.steps)
    wandb_server.down = True
    relay.process.terminate()
    assert "the upload did not end" in relay.finish(None)
    assert not list(fork.run_dir.glob("relay/*.sent"))


def test_tensorboard_erases_a_last_step_that_is_redone_while_it_is_open(fork):
    def losses():
        events = read_events(fork) if (fork.run_dir / "tensorboard").exists() else None
        return [event.value for event in events.Scalars("loss")] if events and events.Tags()["scalars"] else []

    fork.edit("log_relay/to_tensorboard.py", "flush_secs=2", "flush_secs=0")
    append_records(fork.run_dir, [1, 2])
    relay = fork.relay("tensorboard", "--follow")
    relay.wait_until(lambda: losses() == [1, 2])
    rewind_log(fork.run_dir, 1)
    append_records(fork.run_dir, [2], loss=9)
    relay.wait_until(lambda: 9 in losses())
    assert losses() == [1, 9]


@pytest.mark.parametrize("relay_between", [False, True])
def test_tensorboard_keeps_two_records_of_one_step(fork, relay_between):
    for step in (1, 2):
        append_records(fork.run_dir, [step], train=step)
        if relay_between:
            fork.relay("tensorboard").finish()
        append_records(fork.run_dir, [step], val=-step)
    fork.relay("tensorboard").finish()
    events = read_events(fork)
    assert [(event.step, event.value) for event in events.Scalars("train")] == [(1, 1), (2, 2)]
    assert [(event.step, event.value) for event in events.Scalars("val")] == [(1, -1), (2, -2)]


def test_both_work_as_sinks_of_a_plain_loop(fork, wandb_server):
    source = """
import numpy
from pathlib import Path
from log_relay import tensorboard_tracker, wandb_tracker
from log_utils import Mean, make_log_fn
run = Path("run").resolve()
run.mkdir()
with wandb_tracker(run, {}) as first, tensorboard_tracker(run, {}) as second:
    log_fn = make_log_fn(first, second)
    log_fn({"step": 1, "train": Mean(2, 3)})
    log_fn({"step": 1, "val": numpy.float32(4)})
"""
    fork.python(source, **wandb_server.env)
    assert [(row.get("train"), row.get("val")) for row in wandb_server.rows()] == [(2, None), (None, 4)]
    events = read_events(fork)
    assert [event.value for key in ("train", "val") for event in events.Scalars(key)] == [2, 4]


def test_wandb_describes_the_job_and_learns_of_a_preemption_that_signals_every_process(fork, wandb_server):
    body = "signal.signal(signal.SIGTERM, lambda *_: None); ballast = b'x' * 2**29; "
    body += "log(1); wait(); log(2); job.exit_code = 143"
    job = start_job(fork, "wandb", body, **wandb_server.env, **EAGER, WANDB_X_STATS_SAMPLING_INTERVAL="0.2")
    job.wait_until(lambda: any("system.proc.memory.rssMB" in row for row in wandb_server.system_metrics))
    assert max(row.get("system.proc.memory.rssMB", 0) for row in wandb_server.system_metrics) > 512
    job.wait_until(lambda: wandb_server.steps() and "wandb-metadata.json" in wandb_server.files)
    job.signal_all(signal.SIGTERM)
    release(fork)
    assert "deliver the rest" not in job.finish()
    assert (wandb_server.steps(), wandb_server.exit_codes[-1]) == ([1, 2], 143)
    metadata = json.loads(wandb_server.files["wandb-metadata.json"])
    assert (metadata["program"], metadata["args"]) == (str(fork.folder / "job.py"), ["wandb", body])
    assert [row["_timestamp"] for row in wandb_server.rows()] == [record["time"] for record in fork.records()]


def test_a_relay_that_is_cut_off_keeps_what_wandb_has(fork, wandb_server):
    append_records(fork.run_dir, range(100))
    fork.edit("log_relay/relay.py", "EXIT_WAIT_SECONDS = 20", "EXIT_WAIT_SECONDS = 2")
    wandb_server.row_limit = 100
    job = start_job(fork, "wandb", "wait()", **wandb_server.env, **EAGER)
    job.wait_until(lambda: len(wandb_server.steps()) == 100)
    append_records(fork.run_dir, range(100, 1000))
    job.wait_until(lambda: wandb_server.down)
    release(fork)
    assert "deliver the rest" in job.finish()
    wandb_server.row_limit = 1000
    wandb_server.down = False
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == list(range(1000))


def test_a_mode_from_the_settings_file_does_not_count_as_delivered(fork, wandb_server):
    append_records(fork.run_dir, [1, 2])
    python = ["env", "-u", "WANDB_MODE", sys.executable]  # the variable would win over the file
    for mode in ("offline", "disabled"):
        fork.spawn(*python, "-m", "wandb", mode, **wandb_server.env).finish()
        fork.spawn(*python, "log_utils.py", "relay", "run", "--to", "wandb", **wandb_server.env).finish()
        assert not wandb_server.runs and (fork.run_dir / f"relay/wandb-{mode}.sent").exists()
    assert "warning" not in fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == [1, 2]
    assert not any("dummy" in (run.get("entity"), run.get("project")) for run in wandb_server.runs.values())


def test_deleting_the_notes_sends_everything_to_a_new_wandb_run(fork, wandb_server):
    append_records(fork.run_dir, [1, 2])
    fork.relay("wandb", **wandb_server.env).finish()
    for name in ("wandb_run.json", "relay/wandb.sent"):
        (fork.run_dir / name).unlink()
    fork.relay("wandb", **wandb_server.env).finish()
    assert len(wandb_server.runs) == 2 and wandb_server.steps() == [1, 2, 1, 2]


@pytest.mark.skipif(not (ROOT / "examples/trackers").exists(), reason="needs the examples")
def test_the_example_trackers_pass_over_a_histogram_and_mlflow_learns_the_outcome(fork):
    pytest.importorskip("mlflow")
    pytest.importorskip("matplotlib")
    append_records(fork.run_dir, [1], weights=histogram([1, 2]))
    start_job(fork, "", "job.exit_code = 143").finish()
    fork.relay("examples.trackers.mlflow_tracker:track,examples.trackers.curves:track", PYTHONPATH=str(ROOT)).finish()
    assert (fork.run_dir / "curves.png").exists()
    fork.python("""
import mlflow
client = mlflow.MlflowClient("sqlite:///run/mlflow.db")
(run,) = client.search_runs([client.get_experiment_by_name("train").experiment_id])
assert (run.data.metrics, run.info.status) == ({"loss": 1}, "KILLED")
""")
