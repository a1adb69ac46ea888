"""The step-time benchmark still runs. Its figures are not judged here."""

import sys

import pytest

from harness import DEVICE, TESTS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "processes", "contenders"),
    [("mlp", "2", ["bare", "template"]), ("ready", "1", ["bare", "template", "graphs"])],
)
def test_the_benchmark_gives_a_row_for_each_contender(fork, task, processes, contenders):
    options = f"--device {DEVICE} --tasks {task} --processes {processes} --rounds 2 --launches 1 --peers"
    output = fork.spawn(sys.executable, TESTS / "benchmark/step_time.py", *options.split()).finish()
    rows = [line.split() for line in output.splitlines() if line.startswith(task)]
    assert [row[2] for row in rows] == contenders
    assert ("--cuda-graphs" in output) == (task == "ready" and DEVICE == "cpu")
