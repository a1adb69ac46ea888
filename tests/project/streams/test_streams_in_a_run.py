"""Streams through train.py."""

import shutil
import signal

import pytest

from harness import TESTS, Fork, assert_same_run, assert_same_state, import_file, wait_until_gone

data = import_file(TESTS / "streams/data.py")
RELEASED = TESTS / "streams/released"  # what release c259f36 stored in mid-stream, and what it went on to read
SHORT = "--steps 12 --eval-every 6 --save-every 4 --micro-batch-size 6"


def prepared(fork, sizes=(48, 48, 48, 48)):
    shutil.copy(TESTS / "streams/data.py", fork.folder)
    data.write_shards(fork.folder / "train", sizes)
    data.write_shards(fork.folder / "val", [19, 1, 2, 15], first=1000)
    return fork


def test_a_run_trains_and_validates_on_streams(fork):
    output = prepared(fork).train(f"{SHORT} --kind stateful --val-kind bare,sharded,list --workers 2")
    records = {record["step"]: record for record in fork.records()}
    assert "epoch" not in records[6] and records[12]["epoch"] == 12 * 24 / 192
    assert [records[12][f"val/{name}/items"] for name in ("bare", "sharded", "list")] == [37] * 3
    assert len(fork.checkpoint(12)["batches"]["stream"]["lanes"]) == 4
    assert "warning" not in output and "training stream" not in output


def test_epochs_of_unequal_shards_have_each_example_once(fork):
    shutil.copy(TESTS / "streams/model.py", prepared(fork, [10, 70, 10, 70]).folder)
    fork.append("data.py", "Sharded.__len__ = lambda self: 160")
    flags = "--kind sharded --val-kind list --epochs 1 --batch-size 16 --micro-batch-size 8 --workers 1"
    fork.train(flags, 2, base="--out-dir run --device cpu")
    assert sorted(map(int, (fork.folder / "seen.txt").read_text().split())) == list(range(160))
    assert fork.records()[-1]["epoch"] == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stalled_worker_neither_holds_up_a_save_nor_outlives_the_job(number, fork):
    stall = 'if item["number"] == 100:\n                Path("stalled").touch()\n                time.sleep(1000)'
    prepared(fork).edit("data.py", "in read_lines(self.paths):\n", f"in read_lines(self.paths):\n            {stall}\n")
    job = fork.start("--kind bare --val-kind list --workers 2 --log-every 1")
    job.wait_until(lambda: (fork.folder / "stalled").exists() and len(fork.records()) == 3)
    family = job.family()
    family[0].send_signal(number)
    wait_until_gone(family)
    assert len(family) == 4  # with the watchdog
    assert bool(fork.saved_steps()) == (number == signal.SIGTERM)


def test_a_released_run_resumes_exactly(fork):
    for name in ("data.py", "model.py"):
        shutil.copy(TESTS / "streams" / name, fork.folder)
    data.write_shards(fork.folder / "train", [100] * 8)
    data.write_shards(fork.folder / "val", [5], first=1000)
    shutil.copytree(RELEASED / "run", fork.run_dir)
    flags = "--out-dir run --device cpu --kind stateful --val-kind list --steps 80 --batch-size 12 --micro-batch-size 5"
    fork.train(
        "--lr 0.05 --warmup-steps 3 --log-every 40 --eval-every 0 --save-every 40 --amp off --workers 2", base=flags
    )
    assert (fork.folder / "seen.txt").read_text().endswith((RELEASED / "seen.txt").read_text())
    assert fork.records()[-1]["train/loss"] == pytest.approx(0.00188306, rel=1e-4)


@pytest.mark.parametrize("kind", ["plain", "map"])
def test_a_killed_run_resumes_exactly_and_on_other_processes(kind, fork, tmp_path):
    if kind != "plain":
        pytest.importorskip("datasets")
    flags = f"{SHORT} --kind {kind}"
    whole = prepared(Fork(tmp_path / "whole"))
    assert "warning" not in whole.train(flags)

    prepared(fork).train(f"{flags} --workers 2 --background-saves false", code=None, FAULT="kill:7:0")
    assert fork.saved_steps() == [4]
    elsewhere = prepared(Fork(tmp_path / "elsewhere"))
    shutil.copytree(fork.run_dir, elsewhere.run_dir)
    assert "warning" not in fork.train(f"{flags} --workers 0")
    assert_same_run(fork, whole, 12)

    assert "warning" not in elsewhere.train(f"{flags} --workers 1", processes=3)
    assert_same_state(elsewhere.checkpoint(12), whole.checkpoint(12), tolerance=1e-5)
    last, expected = elsewhere.records()[-1], whole.records()[-1]
    assert last["val/items"] == 37 and last["epoch"] == 1.5
    assert last["val/loss"] == pytest.approx(expected["val/loss"], abs=1e-5)


def test_a_killed_job_of_several_processes_resumes_bit_for_bit(fork, tmp_path):
    pytest.importorskip("webdataset")
    flags = f"{SHORT} --kind shuffled_tar --workers 1 --background-saves false"
    whole = prepared(Fork(tmp_path / "whole"), [96, 96])
    whole.train(flags, 3)
    prepared(fork, [96, 96]).train(flags, 3, code=None, FAULT="kill:7:1")
    fork.train(flags, 3)
    assert_same_run(fork, whole, 12)


def test_a_long_way_to_the_place_is_not_taken_for_a_hang(fork):
    flags = "--kind bare --val-kind list --eval-every 0 --save-every 0 --timeout 3"
    prepared(fork, [1000]).train(f"{flags} --steps 25")
    fork.train(f"{flags} --steps 26 --workers 1", 2, SECONDS_FOR_AN_EXAMPLE="0.01")  # 600 take 6 s
    assert fork.records()[-1]["train/highest"] == 26 * 24 - 1


def test_a_damaged_shard_saves_and_the_mended_one_goes_on(fork, tmp_path):
    pytest.importorskip("webdataset")
    flags = f"{SHORT} --kind tar --workers 1"
    whole = prepared(Fork(tmp_path / "whole"))
    whole.train(flags, 2)
    data.damage(prepared(fork).folder / "train/002.tar")
    assert "error: cannot read train/002.tar past example 18" in fork.refusal(flags, 2)
    assert fork.saved_steps() == [3]  # of six examples from that shard
    prepared(fork).train(flags, 2)
    assert_same_state(fork.checkpoint(12), whole.checkpoint(12))


def test_the_end_of_a_generator_saves(fork):
    output = prepared(fork, [80]).refusal(f"{SHORT} --kind generator --val-kind list --workers 1", 2)
    assert "error: the training stream has ended after 80 examples" in output
    assert fork.saved_steps() == [3]


def test_an_endless_validation_stream_ends_the_run_with_a_message(fork):
    output = prepared(fork).refusal(f"{SHORT} --val-kind endless --workers 1 --timeout 3")
    assert "cut it with take(n)" in output
    assert fork.saved_steps()[-1] == 6


def test_processes_that_split_the_stream_themselves_are_refused(fork):
    split = 'return Bare(files("train", "jsonl")[int(os.environ["RANK"]) :: 2]), val'
    prepared(fork).edit("data.py", 'return KINDS[config.kind]("train"), val', split)
    assert "do not split it by rank" in fork.refusal(SHORT, 2)
