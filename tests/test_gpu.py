"""These skip without a GPU."""

import pytest
import torch

from harness import assert_same_run, assert_same_state

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROCESSES = [0, 2]


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("amp", ["off", "auto", "fp16"])
def test_the_host_never_waits_between_records(fork, processes, amp):
    flags = f"--device cuda --amp {amp} --adam --extras --workers 1 --log-every 30 --eval-every 0 --save-every 0"
    fork.train(flags, processes, FAULT="forbid_sync:5:0")
    assert fork.records()[-1]["perf/peak_gpu_gib"] > 0


@pytest.mark.parametrize("processes", PROCESSES)
def test_a_gpu_agrees_with_the_cpu(fork, unbroken, processes):
    fork.train("--device cuda --amp off --dropout 0", processes)
    assert_same_state(fork.checkpoint(), unbroken("--device cpu --dropout 0").checkpoint(), 1e-4)


@pytest.mark.parametrize("processes", PROCESSES)
def test_dropout_on_a_gpu_resumes_exactly(fork, unbroken, processes):
    flags = "--device cuda --adam"
    fork.train(flags, processes, FAULT="kill:13:0", code=None)
    fork.train(flags, processes)
    assert_same_run(fork, unbroken(flags, processes))


def test_compile_settles(fork):
    fork.train("--device cuda --compile", FAULT="forbid_recompile:2:0")
    assert fork.records()[-1]["train/loss"] < fork.records()[0]["train/loss"]
