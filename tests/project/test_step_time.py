"""The benchmarks still run. Their figures are not judged here."""

import sys

from harness import DEVICE, ROOT, TESTS

CONTENDERS = ["bare", "train.py", "release"]


def rows_of(fork, command):
    """Below the heading. This checkout stands in for the release."""
    name, *options = command.split()
    job = fork.spawn(sys.executable, TESTS / "benchmark" / name, "--release", ROOT, *options, literal=True)
    return [line.split() for line in job.finish().splitlines()[1:]]


def test_the_step_time_has_a_row_for_each_contender(fork):
    rows = rows_of(fork, f"step_time.py --device {DEVICE} --tasks toy --processes 2 --rounds 2 --launches 1")
    assert [row[2] for row in rows] == CONTENDERS


def test_the_start_up_has_a_row_for_each_contender(fork):
    assert [row[0] for row in rows_of(fork, "start_up.py --rounds 1")] == CONTENDERS


def test_the_saves_have_a_row_for_each_contender(fork):
    assert [row[0] for row in rows_of(fork, f"saves.py --device {DEVICE} --gib 0.02")] == CONTENDERS


def test_the_memory_has_a_row_for_each_flag(fork):
    rows = rows_of(fork, "memory.py --cases frozen --gib 0.02")
    assert [row[2] for row in rows] == ["--save-frozen=true", "--save-frozen=false"]
