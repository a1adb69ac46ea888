"""Races show only in many runs. Opt in with `pytest -m soak`."""

import random
import time

import pytest

from harness import assert_same_run

pytestmark = pytest.mark.soak


def test_a_hundred_kills_at_random_moments(fork, unbroken):
    flags = "--extras --adam --workers 1 --steps 1500 --log-every 1 --save-every 2 --eval-every 7 --lr 0.01"
    rng = random.Random(0)
    for _ in range(100):
        job = fork.start(flags, 3)
        if rng.random() < 0.1:  # somewhere in the start-up
            time.sleep(rng.uniform(0, 1))
        else:
            job.wait_until(lambda job=job: "\nstep " in job.output)
            time.sleep(rng.uniform(0, 0.5))
        assert job.process.poll() is None, job.output
        job.kill()
    assert 100 < fork.saved_steps()[-1] < 1500
    fork.train(flags, 3)
    assert_same_run(fork, unbroken(flags, 3), 1500)


@pytest.mark.parametrize("attempt", range(100))
def test_an_unbroken_run_on_three_processes_exits_cleanly(fork, attempt):
    assert "terminate called" not in fork.train("--steps 3", 3, PYTHONPATH="")  # an exit as users have it
