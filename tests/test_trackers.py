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
from log_utils import histogram, rewind_metrics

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


@pytest.mark.slow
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


def test_samples_arrive_by_type(fork, wandb_server):
    append_samples(fork.run_dir)
    (fork.run_dir / "6.png").write_text("not a picture")
    append_records(fork.run_dir, [6], sample="6.png")
    fork.relay("wandb,tensorboard", **wandb_server.env).finish()
    *samples, _ = (row["sample"] for row in wandb_server.rows())
    assert [s["_type"] for s in samples] == ["image-file", "video-file", "html-file", "audio-file", "video-file"]
    assert wandb_server.files[samples[1]["path"]] == (fork.run_dir / "2.gif").read_bytes()
    assert "&lt;b&gt;é&lt;/b&gt; *x*" in wandb_server.files[samples[2]["path"]].decode()
    events = read_events(fork)
    assert [image.encoded_image_string[:4] for image in events.Images("sample")[:2]] == [b"\x89PNG", b"GIF8"]
    assert events.Tensors("sample")[0].tensor_proto.string_val[0].decode() == f"    {TEXT}"


def test_redone_steps_arrive_with_their_new_values_from_a_moved_folder(fork, wandb_server):
    append_records(fork.run_dir, [10, 20, 30])
    fork.relay("wandb,tensorboard", **wandb_server.env).finish()
    fork.run_dir.rename(fork.folder / "old")
    shutil.copytree(fork.folder / "old", fork.run_dir)
    rewind_metrics(fork.run_dir, 10)
    append_records(fork.run_dir, [20, 30, 40], loss=0)
    fork.relay("wandb,tensorboard", **wandb_server.env).finish()
    redone = [(20, 0), (30, 0), (40, 0)]
    assert [(row["step"], row["loss"]) for row in wandb_server.rows()] == [(10, 10), (20, 20), (30, 30), *redone]
    assert [(event.step, event.value) for event in read_events(fork).Scalars("loss")] == [(10, 10), *redone]


def test_a_killed_relay_neither_skips_nor_repeats(fork, wandb_server):
    append_records(fork.run_dir, [1, 2, 3])
    relay = fork.relay("wandb,tensorboard", "--follow", **wandb_server.env, **EAGER)
    relay.wait_until(lambda: wandb_server.steps() == [1, 2, 3])
    wandb_server.down = True
    append_records(fork.run_dir, [4])
    relay.wait_until(lambda: len(read_events(fork).scalars.Keys()) and len(read_events(fork).Scalars("loss")) == 4)
    relay.kill()
    wandb_server.down = False
    fork.relay("wandb,tensorboard", **wandb_server.env).finish()
    assert wandb_server.steps() == [event.step for event in read_events(fork).Scalars("loss")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_offline_wandb_is_stored_and_does_not_count_as_delivered(fork, wandb_server):
    append_records(fork.run_dir, [1, 2])
    fork.relay("wandb").finish()
    fork.relay("wandb").finish()
    (stored,) = fork.run_dir.glob("wandb/offline-run-*/*.wandb")
    history = fork.spawn(sys.executable, "-m", "wandb", "leet", "history", stored, "--keys", "loss").finish()
    assert [row["loss"] for row in json.loads(history)["rows"]] == [1, 2]
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == [1, 2]


def test_a_sweep_decides_the_id_and_the_project(fork, wandb_server):
    append_records(fork.run_dir, [1])
    sweep = {"WANDB_SWEEP_ID": "s1", "WANDB_RUN_ID": "trial7", "WANDB_PROJECT": "swept"}
    fork.relay("wandb", **wandb_server.env, **sweep).finish()
    append_records(fork.run_dir, [2])
    fork.relay("wandb", **wandb_server.env).finish()
    assert {name: (run["sweep"], run["project"]) for name, run in wandb_server.runs.items()} == {
        "trial7": ("s1", "swept")
    }
    assert wandb_server.steps() == [1, 2]


@pytest.mark.slow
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
    fork.edit("log_relay/to_wandb.py", "WANDB_UPLOAD_SECONDS = 60", "WANDB_UPLOAD_SECONDS = 2")
    append_records(fork.run_dir, [1])
    relay = fork.relay("wandb", "--follow", **wandb_server.env, **EAGER)
    relay.wait_until(wandb_server.steps)
    wandb_server.down = True
    relay.process.terminate()
    assert "the upload did not end" in relay.finish(None)
    assert not list(fork.run_dir.glob("relay/*.sent"))


def test_an_upload_that_is_refused_is_not_taken_for_delivered(fork, wandb_server):
    append_records(fork.run_dir, [1])
    wandb_server.refusing = True
    assert "the server refused the upload" in fork.relay("wandb", **wandb_server.env).finish(None)
    wandb_server.refusing = False
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == [1]


def test_histograms_arrive_as_histograms(fork, wandb_server):
    values = np.random.default_rng(0).normal(size=1000)
    counts, edges = np.histogram(values, 64)
    append_records(fork.run_dir, [1], weights=histogram(values), empty=histogram([np.nan]))
    assert "warning" not in fork.relay("wandb,tensorboard", **wandb_server.env).finish()
    (row,) = wandb_server.rows()
    assert row["weights"] == {"_type": "histogram", "values": counts.tolist(), "bins": pytest.approx(edges)}
    events = read_events(fork)
    assert events.Tags()["histograms"] == ["weights"]
    bars = events.Histograms("weights")[0].histogram_value
    assert bars.bucket == counts.tolist()
    assert [bars.min, *bars.bucket_limit] == pytest.approx(edges)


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
from log_utils import *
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


def test_wandb_skips_only_the_first_record_of_a_step_if_it_has_only_that(fork, wandb_server):
    append_records(fork.run_dir, [1], time=5, train=1)
    fork.relay("wandb", **wandb_server.env).finish()
    (fork.run_dir / "relay/wandb.sent").unlink()
    append_records(fork.run_dir, [1], time=5, val=2)
    fork.relay("wandb", **wandb_server.env).finish()
    assert [(row.get("train"), row.get("val")) for row in wandb_server.rows()] == [(1, None), (None, 2)]


def test_wandb_describes_the_job_and_not_the_relay(fork, wandb_server):
    body = "ballast = b'x' * 2**30; log(1); wait(); 1 / 0"
    job = start_job(fork, "wandb", body, **wandb_server.env, **EAGER, WANDB_X_STATS_SAMPLING_INTERVAL="0.2")
    job.wait_until(lambda: any("system.proc.memory.rssMB" in row for row in wandb_server.system_metrics))
    assert max(row.get("system.proc.memory.rssMB", 0) for row in wandb_server.system_metrics) > 1024
    release(fork)
    job.finish(1)
    assert wandb_server.exit_codes == [1]
    metadata = json.loads(wandb_server.files["wandb-metadata.json"])
    assert metadata["program"] == str(fork.folder / "job.py")
    assert metadata["args"] == ["wandb", body]
    assert [row["_timestamp"] for row in wandb_server.rows()] == [record["time"] for record in fork.records()]


def test_wandb_learns_the_outcome_from_a_later_relay(fork, wandb_server):
    start_job(fork, "", "log(1); wait()").kill()
    fork.relay("wandb", **wandb_server.env, WANDB_X_STATS_SAMPLING_INTERVAL="0.1").finish()
    start_job(fork, "", "log(2)").finish()
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.exit_codes == [128 + signal.SIGKILL, 0]
    assert wandb_server.system_metrics == []


def test_wandb_learns_of_a_preemption_that_signals_every_process(fork, wandb_server):
    body = "signal.signal(signal.SIGTERM, lambda *_: None); log(1); wait(); log(2); job.exit_code = 143"
    job = start_job(fork, "wandb", body, **wandb_server.env, **EAGER)
    job.wait_until(wandb_server.steps)
    job.signal_all(signal.SIGTERM)
    release(fork)
    assert "deliver the rest" not in job.finish()
    assert wandb_server.steps() == [1, 2]
    assert wandb_server.exit_codes[-1] == 143


@pytest.mark.slow
def test_a_relay_that_is_cut_off_keeps_what_wandb_has(fork, wandb_server):
    steps = list(range(1000))
    append_records(fork.run_dir, steps)
    fork.edit("log_relay/relay.py", "EXIT_WAIT_SECONDS = 20", "EXIT_WAIT_SECONDS = 2")
    wandb_server.row_limit = 200
    job = start_job(fork, "wandb", "wait()", **wandb_server.env, **EAGER)
    job.wait_until(lambda: wandb_server.down)
    release(fork)
    assert "deliver the rest" in job.finish()
    counted = len((fork.run_dir / "relay/wandb.sent").read_bytes()) // 4
    assert 0 < counted <= len(wandb_server.steps()) <= 200

    fork.edit("log_relay/relay.py", "EXIT_WAIT_SECONDS = 2 ", "EXIT_WAIT_SECONDS = 200 ")
    wandb_server.row_limit = len(steps)
    wandb_server.down = False
    assert "deliver the rest" not in start_job(fork, "wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == steps


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_mode_from_the_settings_file_does_not_count_as_delivered(fork, wandb_server, mode):
    append_records(fork.run_dir, [1, 2])
    python = ["env", "-u", "WANDB_MODE", sys.executable]  # the variable would win over the file
    fork.spawn(*python, "-m", "wandb", mode, **wandb_server.env).finish()
    fork.spawn(*python, "log_utils.py", "relay", "run", "--to", "wandb", **wandb_server.env).finish()
    assert not wandb_server.runs
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == [1, 2]
    assert not any("dummy" in (run.get("entity"), run.get("project")) for run in wandb_server.runs.values())


def test_a_stored_dummy_identity_is_dropped(fork, wandb_server):
    append_records(fork.run_dir, [1])
    fork.relay("wandb", **wandb_server.env | {"WANDB_MODE": "disabled"}).finish()
    (fork.run_dir / "relay/wandb-disabled.sent").rename(fork.run_dir / "relay/wandb.sent")
    (fork.run_dir / "wandb_run.json").write_text('{"id": "dummy-a1", "entity": "dummy", "project": "dummy"}')
    append_records(fork.run_dir, [2])
    fork.relay("wandb", **wandb_server.env).finish()
    assert wandb_server.steps() == [1, 2]
    assert not any("dummy" in (run.get("entity"), run.get("project")) for run in wandb_server.runs.values())


@pytest.mark.parametrize("status", [410, pytest.param(409, marks=pytest.mark.slow)])
def test_a_deleted_run_is_sent_again_as_a_new_one(fork, wandb_server, status):
    append_records(fork.run_dir, [1])
    fork.relay("wandb", **wandb_server.env, WANDB_PROJECT="shoes").finish()
    (old,) = wandb_server.runs
    wandb_server.delete(old, status)
    append_records(fork.run_dir, [2])
    assert f"{old} was deleted" in fork.relay("wandb", **wandb_server.env, WANDB_INIT_TIMEOUT="10").finish()
    assert wandb_server.steps() == [1, 2]
    (run,) = wandb_server.runs.values()
    assert (run["project"], run["displayName"]) == ("shoes", "run")


def test_a_deleted_run_that_the_user_names_is_refused(fork, wandb_server):
    append_records(fork.run_dir, [1])
    wandb_server.deleted["mine"] = 410
    assert "unset WANDB_RUN_ID" in fork.relay("wandb", **wandb_server.env, WANDB_RUN_ID="mine").finish(None)


@pytest.mark.slow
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
