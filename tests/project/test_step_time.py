"""The benchmarks still run. Their figures are not judged here."""

import sys

import pytest

from harness import DEVICE, HAS_SHIPPED_TASK, TESTS

pytestmark = pytest.mark.slow


def rows_of(fork, command):
    name, *options = command.split()
    output = fork.spawn(sys.executable, TESTS / "benchmark" / name, *options, literal=True).finish()
    return [line.split() for line in output.splitlines() if line.strip()]


def test_the_step_time_has_a_row_for_each_contender(fork):
    options = f"--device {DEVICE} --tasks mlp --processes 2 --rounds 2 --launches 1 --peers"
    rows = rows_of(fork, f"step_time.py {options}")
    assert [row[2] for row in rows if row[0] == "mlp"] == ["bare", "template", "minimal"]


def test_the_start_up_has_a_row_for_each_contender(fork):
    assert [row[0] for row in rows_of(fork, "start_up.py --rounds 1")[1:]] == ["bare", "template", "minimal"]


def test_the_memory_has_a_row_for_each_flag(fork):
    rows = rows_of(fork, "memory.py --cases state --gib 0.02")
    assert [row[2] for row in rows[1:]] == ["--background-saves=false", "defaults"]


@pytest.mark.skipif(not HAS_SHIPPED_TASK, reason="the shipped model has been replaced")
def test_the_command_for_a_gpu_runs_every_item(fork):
    rows = rows_of(fork, "gpu.py --smoke")
    assert [row[-1] for row in rows[-7:]] == ["Verdict", *["ran"] * 6]
    assert ["--cuda-graphs", "does", "nothing"] in [row[:3] for row in rows]  # the figure must not pass for graphs
