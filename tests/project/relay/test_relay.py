"""The relay, with trackers that write what they get into a file."""

import json
import os
import shlex
import shutil
import signal
import sys
import threading
import zlib

import psutil
import pytest

from harness import append_records, assert_same_run, read_lines, wait_until_gone
from log_relay import background_relays, read_job
from log_utils import HIDDEN, rewind_log

DEEP_LINE = b'{"step": 1, "x": ' + b"[" * 5000 + b"]" * 5000 + b"}\n"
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
def outcome(run_dir, config):
    from log_relay import read_job
    with direct(run_dir, config) as sink:
        yield sink
    print("closing")
    with open("outcomes", "a") as file:
        file.write(json.dumps(read_job(run_dir).get("exit_code")) + "\\n")

@contextmanager
def peak_memory(run_dir, config):
    yield lambda record: None
    print(__import__("psutil").Process().memory_info().rss)
"""


JOB = """
import os, signal, sys, time
from log_relay import background_relays
from log_utils import jsonl_sink

def wait():
    open("waiting", "w").close()
    while os.path.exists("waiting"):
        time.sleep(0.02)

def log(step):
    jsonl_sink("run")({"step": step, "time": time.time(), "loss": step})

os.makedirs("run", exist_ok=True)
with background_relays("run", sys.argv[1].split(), note_job="RERUN" not in os.environ) as job:
    exec(sys.argv[2])
"""


def start_job(fork, trackers, body="", **env):
    """A plain loop with relays, which starts much faster than train.py."""
    (fork.folder / "job.py").write_text(JOB)
    job = fork.spawn(sys.executable, "job.py", trackers, body, literal=True, **env)
    if "wait()" in body:
        job.wait_until((fork.folder / "waiting").exists)
    return job


def release(fork):
    (fork.folder / "waiting").unlink()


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
    assert "pip install tensorboard" in fork.spawn(*command[:-1], "tensorboard").finish(1)


def test_mistakes_are_refused(fork, got):
    assert fork.relay("wandbb").finish(1).startswith("error: unknown tracker 'wandbb'")
    assert "error: unknown tracker 'wandbb'" in fork.refusal("--trackers wandbb")
    assert "has no metrics.jsonl" in fork.relay("mine:direct").finish(1)
    assert "No module named 'yours'" in fork.relay("yours:direct").finish(1)
    assert "no attribute 'drect'" in fork.relay("mine:drect").finish(1)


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
    rewind_log(fork.run_dir, 1)
    append_records(fork.run_dir, [2, 3, 4], loss=9)
    (fork.run_dir / "config.json").write_text('{"lr": 2}')
    relay.process.send_signal(signal.SIGCONT)
    relay.wait_until(lambda: got() == [1, 2, 3, 2, 3, 4])
    relay.process.send_signal(signal.SIGINT)
    assert "warning" not in relay.finish()

    rewind_log(fork.run_dir, 3)
    append_records(fork.run_dir, [4], loss=8)
    fork.relay("mine:direct").finish()
    assert got("loss") == [1, 2, 3, 9, 9, 9, 8] and got("config")[-1] == {"lr": 2}


def test_an_open_tracker_is_opened_again_with_a_new_config(fork, got):
    append_records(fork.run_dir, [1])
    relay = fork.relay("mine:outcome", "--follow")
    relay.wait_until(got)
    (fork.folder / "next.json").write_text('{"lr": 2}')
    (fork.folder / "next.json").rename(fork.run_dir / "config.json")
    relay.wait_until(lambda: "closing" in relay.output)
    append_records(fork.run_dir, [2])
    relay.wait_until(lambda: 2 in got())
    assert got("config") == [{}, {"lr": 2}]


def test_damaged_lines_and_stray_samples_are_skipped(fork, got):
    append_records(fork.run_dir, [1], sample="a.txt")
    (fork.run_dir / "a.txt").touch()
    (fork.run_dir / "link.txt").symlink_to(fork.folder / "mine.py")
    with (fork.run_dir / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": \xff\x00\n[2]\n' + DEEP_LINE)
    for step, sample in enumerate(["../mine.py", str(fork.folder / "mine.py"), "link.txt", "gone.txt", 7], 2):
        append_records(fork.run_dir, [step], sample=sample)
    output = fork.relay("mine:direct").finish()
    assert all(f"skipped line {number} " in output for number in (2, 3, 4))
    assert got("sample") == [str(fork.run_dir / "a.txt"), None, None, None, None, None]


def test_memory_does_not_grow_with_the_log(fork, got):
    sizes = []
    for count in (1000, 200_000):
        append_records(fork.run_dir, range(count))
        sizes.append(int(fork.relay("mine:peak_memory").finish()))
    assert sizes[1] - sizes[0] < 2 * 2**20


@pytest.mark.parametrize("trouble", ["1 / 0", "os.kill(os.getpid(), signal.SIGKILL)", "while True: time.sleep(1)"])
def test_a_tracker_never_costs_a_run(fork, got, unbroken, trouble):
    if "sleep" in trouble:
        fork.edit("log_relay/relay.py", "EXIT_WAIT_SECONDS = 20", "EXIT_WAIT_SECONDS = 3")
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


def test_a_stop_signal_leaves_the_relay_of_a_job_alive(fork, got):
    job = start_job(fork, "mine:direct", "log(1); wait(); log(2)")
    job.wait_until(got)
    _, relay = job.family()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        relay.send_signal(number)
    release(fork)
    assert job.finish() == ""
    assert got() == [1, 2]


def test_a_closed_terminal_ends_a_relay_cleanly(fork, got):
    append_records(fork.run_dir, [1, 2])
    fork.python("""
import os, pty, signal, sys, time
pid, terminal = pty.fork()
if not pid:
    os.execv(sys.executable, [sys.executable, *"log_utils.py relay run --to mine:direct --follow".split()])
while not os.path.exists("got") or open("got").read().count("step") < 2:
    time.sleep(0.02)
os.close(terminal)
assert os.waitpid(pid, 0)[1] == 0
""")
    fork.relay("mine:direct").finish()
    assert got() == [1, 2]


def test_a_relay_under_nohup_goes_on(fork, got):
    relay = fork.spawn("nohup", sys.executable, "log_utils.py", "relay", "run", "--to", "mine:direct", "--follow")
    for step in (1, 2, 3):
        append_records(fork.run_dir, [step])
        relay.wait_until(lambda step=step: step in got())
        relay.process.send_signal(signal.SIGHUP)


def test_a_short_job_keeps_what_it_has_sent_of_a_backlog(fork, got):
    fork.edit("log_relay/relay.py", "EXIT_WAIT_SECONDS = 20", "EXIT_WAIT_SECONDS = 200")
    fork.edit("log_relay/__main__.py", "0.75 * EXIT_WAIT_SECONDS", "0")
    append_records(fork.run_dir, range(300))
    job = start_job(fork, "mine:direct", "wait()", TROUBLE="while not os.path.exists('go'): time.sleep(0.02)")
    job.wait_until(lambda: got() == [0, 1, 2, 3])
    _, relay = job.family()
    threads = relay.num_threads()
    release(fork)
    job.wait_until(lambda: relay.num_threads() < threads)  # it has heard of the job's end
    (fork.folder / "go").touch()
    assert "deliver the rest" in job.finish()
    assert got() == [0, 1, 2, 3, 4]
    fork.relay("mine:direct").finish()
    assert got() == list(range(300))


def write_ledger(run_dir, name):
    """Counts the whole log as sent, in the released format."""
    log = (run_dir / "metrics.jsonl").read_bytes()
    checksums = [zlib.crc32(log[: end + 1]) for end, byte in enumerate(log) if byte == ord("\n")]
    (run_dir / "relay").mkdir()
    (run_dir / f"relay/{name}.sent").write_bytes(b"".join(checksum.to_bytes(4, "big") for checksum in checksums))


def test_a_released_ledger_is_read(fork, got):
    append_records(fork.run_dir, range(3000))  # more than is read at once
    write_ledger(fork.run_dir, "mine-queued")
    append_records(fork.run_dir, [3000])
    fork.relay("mine:queued").finish()
    assert got() == [3000]


def test_relays_leave_nothing_behind_in_a_thread(fork, got, monkeypatch):
    monkeypatch.chdir(fork.folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    append_records(fork.run_dir, [1])
    source = "import log_relay, pathlib; print(log_relay.read_job(pathlib.Path('run'))['exit_code'])"
    probe = [sys.executable, "-S", "-c", source]
    seen = []

    def job():
        with background_relays(fork.run_dir, ["mine:direct"], note_job=True, command=["study.py", "--lr", "2"]):
            assert read_job(fork.run_dir)["exit_code"] is None  # which must not release the lock
            seen.append(fork.spawn(*probe).finish())

    def held():
        me = psutil.Process()
        return me.num_fds() - len(fork.jobs), me.children(), threading.enumerate()  # a job has its output file

    before = held()
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()
    assert held() == before and got() == [1]
    note = read_job(fork.run_dir)
    assert (note["command"][1:], note["program"]) == (["study.py", "--lr", "2"], str(fork.folder / "study.py"))
    assert [*seen, fork.spawn(*probe).finish()] == ["None\n", "0\n"]


def test_the_lock_of_the_loop_outlasts_its_relays(fork, got):
    append_records(fork.run_dir, [1])
    with (fork.run_dir / "train.lock").open("ab") as lock:
        os.lockf(lock.fileno(), os.F_TLOCK, 0)
        with background_relays(fork.run_dir, [], note_job=True):
            read_job(fork.run_dir)
        source = "import os; os.lockf(os.open('run/train.lock', os.O_RDWR), os.F_TLOCK, 0)"
        assert "BlockingIOError" in fork.spawn(sys.executable, "-S", "-c", source).finish(1)


def test_the_note_holds_no_secret(fork, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-0123456789")
    fork.run_dir.mkdir()
    command = "train.py --pad-token <pad> --hf-token {} --note={} --url https://me:{}@example.invalid"
    with background_relays(fork.run_dir, [], True, command.format("abc", "made-up-0123456789", "word").split()):
        pass
    assert read_job(fork.run_dir)["command"][1:] == command.format(HIDDEN, HIDDEN, HIDDEN).split()


def test_only_a_flag_of_this_command_names_a_module_and_a_deep_line_stops_nothing(fork, got):
    (fork.folder / "theirs.py").write_text("open('imported', 'w').close()\nfrom mine import direct")
    fork.train("--trackers theirs:direct --steps 4")
    for name in ("imported", "got"):
        (fork.folder / name).unlink()
    with (fork.run_dir / "metrics.jsonl").open("ab") as file:
        file.write(DEEP_LINE)
    assert "skipped line 3 " in fork.relay("mine:queued").finish()
    fork.train("--steps 6")
    fork.train("--trackers mine:queued --steps 8")
    assert got() == [2, 4, 5, 6, 8] and not (fork.folder / "imported").exists()


def test_a_write_that_finds_no_room_keeps_the_old_file(fork):
    (fork.folder / "kept").write_text("old")
    source = """
import pathlib, resource, log_relay
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for size in (2000, 10**6):  # one fails on closing, and one in the body
    try:
        with log_relay.atomic_write(pathlib.Path("kept")) as file:
            file.write(bytes(size))
    except OSError as error:
        print(error)
"""
    assert fork.spawn(sys.executable, "-BS", "-c", source).finish().count("File too large") == 2
    assert [path.read_text() for path in fork.folder.glob("kept*")] == ["old"]


@pytest.mark.parametrize(
    ("ending", "exit_code"),
    [
        ("", 0),
        ("job.exit_code = 143", 143),
        ("1 / 0", 1),
        ("sys.exit(3)", 3),
        ("sys.exit('why')", 1),
        ("raise KeyboardInterrupt", 130),
    ],
)
def test_a_tracker_learns_once_how_the_job_ended(fork, got, ending, exit_code):
    job = start_job(fork, "mine:outcome", f"log(1); {ending}")
    job.finish(0 if exit_code in (0, 143) else None)
    start_job(fork, "mine:outcome", "job.exit_code = 9", RERUN="").finish()
    fork.relay("mine:outcome").finish()
    assert read_lines(fork.folder / "outcomes") == [exit_code]
    assert read_job(fork.run_dir)["command"][1:] == job.process.args[1:]


def test_the_relay_of_a_killed_job_reports_that_and_ends(fork, got):
    job = start_job(fork, "mine:outcome", "log(1); wait()")
    job.wait_until(got)
    assert read_job(fork.run_dir)["exit_code"] is None
    family = job.family()
    job.process.kill()
    wait_until_gone(family)
    assert read_lines(fork.folder / "outcomes") == [128 + signal.SIGKILL]


def test_a_following_relay_reports_each_job_even_without_a_new_record(fork, got):
    relay = fork.relay("mine:outcome", "--follow")
    start_job(fork, "", "log(1); job.exit_code = 143").finish()
    relay.wait_until(lambda: 143 in read_lines(fork.folder / "outcomes"))
    start_job(fork, "", "1 / 0").finish(1)
    relay.wait_until(lambda: read_lines(fork.folder / "outcomes") == [143, 1])
    assert got() == [1]


def test_a_job_elsewhere_that_shows_no_lock_counts_as_killed_only_after_a_silence(fork, got):
    fork.run_dir.mkdir()
    (fork.run_dir / "job.json").write_text('{"host": "elsewhere", "pid": 1, "exit_code": null}')
    relay = fork.relay("mine:outcome", "--follow")
    for step in range(5):
        append_records(fork.run_dir, [step])
        relay.wait_until(lambda step=step: step in got())
    assert "closing" not in relay.output
    for name in ("job.json", "metrics.jsonl"):
        os.utime(fork.run_dir / name, (0, 0))
    relay.wait_until(lambda: read_lines(fork.folder / "outcomes") == [128 + signal.SIGKILL])


def test_a_second_job_leaves_the_note_of_the_first_alone(fork):
    first = start_job(fork, "", "wait(); job.exit_code = 1")
    start_job(fork, "", "job.exit_code = 2").finish()
    assert read_job(fork.run_dir)["exit_code"] is None
    release(fork)
    first.finish()
    assert read_job(fork.run_dir)["exit_code"] == 1


@pytest.mark.parametrize("note", ["", "[]", '{"exit_code": null}'])
def test_a_damaged_note_holds_no_record_back(fork, got, note):
    append_records(fork.run_dir, [1])
    (fork.run_dir / "job.json").write_text(note)
    fork.relay("mine:direct").finish()
    assert got() == [1]


def test_a_tracker_that_raises_or_dies_costs_the_job_nothing(fork, got):
    for trouble in ("1 / 0", "os.kill(os.getpid(), signal.SIGKILL)"):
        assert start_job(fork, "mine:direct", "log(4)", TROUBLE=trouble).finish().count("deliver the rest") == 1
    fork.relay("mine:direct").finish()
    assert got() == [4, 4]


NOTING_TRACKER = """
import contextlib

@contextlib.contextmanager
def track(run_dir, config):
    yield lambda record: print("sent", record["step"], flush=True)
"""


def test_a_relay_does_not_take_up_another_run_in_the_same_place(fork):
    (fork.folder / "noting.py").write_text(NOTING_TRACKER)
    append_records(fork.run_dir, [1])
    relay = fork.relay("noting:track", "--follow")
    relay.wait_until(lambda: "sent 1" in relay.output)
    relay.signal_all(signal.SIGSTOP)
    shutil.rmtree(fork.run_dir)
    append_records(fork.run_dir, [7])
    relay.signal_all(signal.SIGCONT)
    output = relay.finish(None)
    assert "was removed or replaced" in output and "sent 7" not in output
