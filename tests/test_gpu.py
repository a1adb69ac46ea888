"""What only a GPU can show. These skip without one; TEST_DEVICE=cuda moves the other tests there too."""

import pytest
import torch
from torch.utils.data import default_collate

from harness import assert_same_run, assert_same_state, start_nodes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROCESSES = [0, 2]


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("options", ["--amp off", "--amp auto --workers 1", "--amp fp16"])
def test_the_host_never_waits_between_records(fork, processes, options):
    flags = f"--device cuda {options} --adam --extras --log-every 30 --eval-every 0 --save-every 0"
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


def test_a_run_moves_to_a_machine_with_no_gpu_and_back(fork, unbroken):
    flags = "--adam --lr 0.01 --dropout 0 --decay-fraction 0"
    fork.train(f"{flags} --device auto --steps 10")
    fork.train(f"{flags} --device auto --steps 20", CUDA_VISIBLE_DEVICES="")
    fork.train(f"{flags} --device auto")
    assert ["perf/peak_gpu_gib" in r for r in fork.records() if "val/loss" in r] == [True, False, True]
    assert_same_state(fork.checkpoint(), unbroken(f"{flags} --device cpu").checkpoint(), 1e-4)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_copied_from_pinned_memory(train, workers):
    config = train.TrainConfig(steps=1, batch_size=4, workers=workers)
    batches = train.Batches(config, torch.device("cuda"), [{"x": torch.ones(2**18)}], [], default_collate)
    with torch.profiler.profile() as profile:
        ((_, _, batch, _),) = batches.training(0)
        torch.cuda.synchronize()
    train.close_loaders()
    assert batch["x"].sum() == 2**20
    assert [event.name for event in profile.events() if "HtoD" in event.name] == ["Memcpy HtoD (Pinned -> Device)"]


def test_data_may_live_on_the_gpu(train):
    examples = list(torch.ones(3, device="cuda"))
    batches = train.Batches(train.TrainConfig(steps=1), torch.device("cuda"), examples, examples, default_collate)
    assert [batch.sum() for _, _, batch, _ in [*batches.training(0), *batches.serve(batches.val_loader)]] == [64, 3]


def test_a_node_that_has_lost_its_gpu_is_named(fork):
    nodes = start_nodes([fork, fork], "--device auto", envs=[{}, {"CUDA_VISIBLE_DEVICES": ""}])
    assert "check each node's GPU driver" in "".join(node.finish(None) for node in nodes)


@pytest.mark.parametrize("processes", PROCESSES)
def test_compile_settles(fork, processes):
    fork.train("--device cuda --amp auto --compile", processes, FAULT="forbid_recompile:2:0")
    assert fork.records()[-1]["train/loss"] < fork.records()[0]["train/loss"]
