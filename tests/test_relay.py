"""The relay, with trackers that write what they get into a file."""

import json
import shlex
import signal
import sys

import pytest

from harness import append_records, assert_same_run, read_lines
from log_utils import rewind_metrics

TRACKERS = """
import json, os, random, signal, time
from contextlib import contextmanager

@contextmanager
def direct(run_dir, config):
    def sink(record):
        random.random()
        if record["step"] == 4 and "TROUBLE" in os.environ:
            exec(os.environ["TROUBLE"])
        with open("got", "a") as file:
            file.write(json.dumps(record | {"config": config}) + "\\n")
    yield sink

@contextmanager
def queued(run_dir, config):
    queue = []
    yield lambda record: (queue.append(record), open(f"queued{record['step']}", "w").close())
    if "TROUBLE" in os.environ:
        raise OSError("the upload failed")
    with open("got", "a") as file:
        file.writelines(json.dumps(record) + "\\n" for record in queue)

@contextmanager
def peak_memory(run_dir, config):
    yield lambda record: None
    print(__import__("psutil").Process().memory_info().rss)
"""


@pytest.fixture
def got(fork):
    (fork.folder / "mine.py").write_text(TRACKERS)
    return lambda key="step": [record.get(key) for record in read_lines(fork.folder / "got")]


def test_it_sends_each_record_once_with_no_packages(fork, got):
    command = [sys.executable, "-S", "log_utils.py", "relay", "run", "--to", "mine:direct"]
    append_records(fork.run_dir, [1, 2])
    fork.spawn(*command).finish()
    fork.spawn(*command).finish()
    append_records(fork.run_dir, [3])
    fork.spawn(*command).finish()
    assert got() == [1, 2, 3]
    assert "pip install tensorboard" in fork.spawn(*command[:-1], "tensorboard").finish(2)


def test_mistakes_are_refused(fork, got):
    assert "has no metrics.jsonl" in fork.relay("mine:direct").finish(2)
    assert "No module named 'yours'" in fork.relay("yours:direct").finish(2)
    assert "no attribute 'drect'" in fork.relay("mine:drect").finish(2)


def test_a_queued_record_is_not_yet_delivered(fork, got):
    append_records(fork.run_dir, [1, 2])
    killed = fork.relay("mine:queued", "--follow")
    killed.wait_until((fork.folder / "queued2").exists)
    killed.kill()
    assert "the upload failed" in fork.relay("mine:queued", TROUBLE="").finish(None)
    append_records(fork.run_dir, [3])
    stopped = fork.relay("mine:queued", "--follow")
    stopped.wait_until((fork.folder / "queued3").exists)
    assert "another relay" in fork.relay("mine:queued").finish(None)
    stopped.process.send_signal(signal.SIGTERM)
    stopped.finish()
    fork.relay("mine:queued").finish()
    assert got() == [1, 2, 3]


def test_follow_waits_and_keeps_up_through_half_lines_and_rollbacks(fork, got):
    relay = fork.relay("mine:direct", "--follow")
    relay.wait_until(lambda: "waiting" in relay.output)
    append_records(fork.run_dir, [1, 2])
    with (fork.run_dir / "metrics.jsonl").open("ab", buffering=0) as file:
        file.write(b'{"step": 3, "lo')
        relay.wait_until(lambda: got() == [1, 2])
        file.write(b'ss": 3}\n')
    relay.wait_until(lambda: got() == [1, 2, 3])

    relay.process.send_signal(signal.SIGSTOP)  # so that it never sees the log shorter
    rewind_metrics(fork.run_dir, 1)
    append_records(fork.run_dir, [2, 3, 4], loss=9)
    (fork.run_dir / "config.json").write_text('{"lr": 2}')
    relay.process.send_signal(signal.SIGCONT)
    relay.wait_until(lambda: got() == [1, 2, 3, 2, 3, 4])
    relay.process.send_signal(signal.SIGINT)
    assert "warning" not in relay.finish()

    rewind_metrics(fork.run_dir, 3)
    append_records(fork.run_dir, [4], loss=8)
    fork.relay("mine:direct").finish()
    assert got("loss") == [1, 2, 3, 9, 9, 9, 8] and got("config")[-1] == {"lr": 2}


def test_damaged_lines_and_stray_samples_are_skipped(fork, got):
    append_records(fork.run_dir, [1], sample="a.txt")
    (fork.run_dir / "a.txt").touch()
    (fork.run_dir / "link.txt").symlink_to(fork.folder / "mine.py")
    with (fork.run_dir / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": \xff\x00\n[2]\n')
    for step, sample in enumerate(["../mine.py", str(fork.folder / "mine.py"), "link.txt", "gone.txt", 7], 2):
        append_records(fork.run_dir, [step], sample=sample)
    output = fork.relay("mine:direct").finish()
    assert "skipped line 2 " in output and "skipped line 3 " in output
    assert got("sample") == [str(fork.run_dir / "a.txt"), None, None, None, None, None]


def test_memory_does_not_grow_with_the_log(fork, got):
    sizes = []
    for count in (1000, 200_000):
        append_records(fork.run_dir, range(count))
        sizes.append(int(fork.relay("mine:peak_memory").finish()))
    assert sizes[1] - sizes[0] < 2 * 2**20


@pytest.mark.parametrize("trouble", ["1 / 0", "os.kill(os.getpid(), signal.SIGKILL)", "while True: pass"])
def test_a_tracker_never_costs_a_run(fork, got, unbroken, trouble):
    fork.edit("log_utils.py", "EXIT_WAIT_SECONDS = 20", "EXIT_WAIT_SECONDS = 4")
    output = fork.train("--trackers mine:direct", TROUBLE=trouble)
    assert_same_run(fork, unbroken())
    (warning,) = [line for line in output.splitlines() if line.startswith("warning")]
    fork.spawn(sys.executable, *shlex.split(warning.partition("with: python")[2])).finish()
    steps = [record["step"] for record in fork.records()]
    assert got() == (steps if trouble == "1 / 0" else [2, *steps])


def test_a_signal_to_the_whole_job_still_delivers_the_last_record(fork, got):
    job = fork.start("--trackers mine:direct", FAULT="wait:7:0")
    job.wait_until(lambda: got() == [2, 4, 5, 6] and (fork.folder / "waiting").exists())
    job.signal_all(signal.SIGTERM)
    (fork.folder / "waiting").unlink()
    job.finish(128 + signal.SIGTERM)
    assert got() == [2, 4, 5, 6, 7]
    assert got("config")[0] == json.loads((fork.run_dir / "config.json").read_text())
