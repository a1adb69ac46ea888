"""What only a GPU can show. TEST_DEVICE=cuda moves the other tests there too.

Each test also has a slow case on the CPU, so that a fault in its own set-up shows without a GPU.
"""

import json
import re
import shutil

import pytest
import torch

from harness import TESTS, Fork, assert_same_run, assert_same_state, start_nodes

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROCESSES = [0, 2]
USUAL = "--adam --extras"  # tests with the same flags share their unbroken run
ONE_RECORD = "--log-every 30 --eval-every 0 --save-every 0"


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


def append(fork, name, source):
    with (fork.folder / name).open("a") as file:
        file.write("\n" + source)


WAITS_ARE_ERRORS = """
def set_sync_debug_mode(mode, set_mode=torch.cuda.set_sync_debug_mode, synchronize=torch.cuda.synchronize):
    print("waits:", mode)
    torch.cuda.synchronize = None if mode == "error" else synchronize  # torch's mode lets this one pass
    if torch.cuda.is_initialized():
        set_mode(mode)

torch.cuda.set_sync_debug_mode = set_sync_debug_mode
"""


def train_without_waits(fork, flags, processes):
    """A wait for the GPU is an error in steps 6 to 15."""
    append(fork, "model.py", WAITS_ARE_ERRORS)
    output = fork.train(f"{flags} {USUAL} {ONE_RECORD}", processes, FAULT="forbid_sync:5:0")
    assert "waits: error" in output and "waits: default" in output
    return output


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("options", ["--amp off", "--amp auto --workers 1", "--amp fp16"])
def test_the_host_never_waits_between_records(fork, device, processes, options):
    train_without_waits(fork, f"--device {device} {options}", processes)
    assert (fork.records()[-1].get("perf/peak_gpu_gib", 0) > 0) == (device == "cuda")


@pytest.mark.parametrize("processes", PROCESSES)
def test_a_gpu_agrees_with_the_cpu(fork, unbroken, device, processes):
    fork.train(f"--device {device} --amp off --dropout 0", processes)
    assert_same_state(fork.checkpoint(), unbroken("--device cpu --dropout 0").checkpoint(), 1e-4)


@pytest.mark.parametrize("processes", PROCESSES)
def test_dropout_on_a_gpu_resumes_exactly(fork, unbroken, device, processes):
    flags = f"--device {device} {USUAL}"
    fork.train(flags, processes, FAULT="kill:13:0", code=None)
    fork.train(flags, processes)
    assert_same_run(fork, unbroken(flags, processes))


def test_a_run_moves_to_a_machine_with_no_gpu_and_back(fork, unbroken, device):
    flags = "--adam --lr 0.01 --dropout 0 --decay-fraction 0"
    fork.train(f"{flags} --device {device} --steps 10")
    fork.train(f"{flags} --device auto --steps 20", CUDA_VISIBLE_DEVICES="")
    fork.train(f"{flags} --device {device}")
    on_gpu = ["perf/peak_gpu_gib" in record for record in fork.records() if "val/loss" in record]
    assert on_gpu == [device == "cuda", False, device == "cuda"]
    assert_same_state(fork.checkpoint(), unbroken(f"{flags} --device cpu").checkpoint(), 1e-4)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_copied_from_pinned_memory(fork, device, workers):
    fork.train(f"--device {device} --workers {workers} {ONE_RECORD}", FAULT="count:5:0")
    counts = json.loads((fork.folder / "counts.json").read_text())
    assert counts["aten::cross_entropy_loss"] == 50  # ten steps of five micro-batches
    copies = [name for name in counts if "HtoD" in name]
    assert copies == (["Memcpy HtoD (Pinned -> Device)"] if device == "cuda" else [])


EXAMPLES_ON_THE_DEVICE = """
def get_on_device(self, index, get=Sequences.__getitem__):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(os.environ["PLACE"]), get(self, index))

Sequences.__getitem__ = get_on_device
"""


def test_data_may_live_on_the_gpu(fork, unbroken, device):
    flags = f"--device {device} {USUAL}"
    append(fork, "data.py", EXAMPLES_ON_THE_DEVICE)
    fork.train(flags, PLACE=device)
    assert_same_run(fork, unbroken(flags))


def test_a_node_that_has_lost_its_gpu_is_named(fork, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    has_gpu = device == "cuda"
    nodes = start_nodes([fork, fork], "--device auto", envs=[{} if has_gpu else hidden, hidden])
    output = "".join(node.finish(None if has_gpu else 0) for node in nodes)
    assert ("check each node's GPU driver" in output) == has_gpu


def compile_quickly_on_a_cpu(fork, device):
    """This backend also leaves the operations where a tape can record them."""
    if device == "cpu":
        append(
            fork, "model.py", "import functools\ntorch.compile = functools.partial(torch.compile, backend='aot_eager')"
        )


@pytest.mark.parametrize("processes", PROCESSES)
def test_compile_settles(fork, device, processes):
    compile_quickly_on_a_cpu(fork, device)
    fork.train(f"--device {device} --amp auto --compile", processes, FAULT="forbid_recompile:2:0")
    assert fork.records()[-1]["train/loss"] < fork.records()[0]["train/loss"]


# Saves

A_LATE_WRITE = """
def save_late(content, file, save=torch.save, **options):
    if isinstance(content, dict) and content.get("step") == 5:
        while current_step() < 10:  # this never ends if the loop waits for the write
            time.sleep(0.01)
        tensors = [*content["model"].values(), *content["ema"].values(), content["optimizer"]["state"][0]["exp_avg"]]
        print("written from:", *{(t.device.type, torch.cuda.is_initialized() and t.is_pinned()) for t in tensors})
    save(content, file, **options)

torch.save = save_late
"""


@pytest.mark.parametrize("processes", PROCESSES)
def test_a_save_holds_its_own_step_while_training_goes_on(fork, unbroken, device, processes):
    flags = f"--device {device} --adam --extras --keep 6"
    append(fork, "model.py", A_LATE_WRITE)
    assert f"written from: ('cpu', {device == 'cuda'})\n" in fork.train(flags, processes)
    in_the_loop = unbroken(f"{flags} --background-saves false", processes)
    for step in (5, 10, 30, "best"):
        assert_same_state(fork.checkpoint(step), in_the_loop.checkpoint(step))


# --cuda-graphs

ON_A_TAPE = """
from plumbing.tape import TapeRecorder

def graphed(net, device):
    return Graphed(net, TapeRecorder(device))
"""
COUNTING_REPLAYS = """
def counted(ctx, *gradients, backward=Replay.backward):
    with open("replays", "a") as file:
        file.write("." * (RANK == 0))
    return backward(ctx, *gradients)

Replay.backward = staticmethod(counted)
"""


@pytest.fixture
def with_graphs(fork, device):
    """The fork, with a count of rank 0's replays. On a CPU, a tape stands in for CUDA's capture."""
    if device == "cpu":
        shutil.copy(TESTS / "tape.py", fork.folder / "plumbing")
        append(fork, "plumbing/step/graphs/replay.py", ON_A_TAPE)
    append(fork, "plumbing/step/graphs/replay.py", COUNTING_REPLAYS)
    (fork.folder / "replays").touch()
    return fork


@pytest.fixture
def eager(tmp_path):
    """A second fork, for a test that edits both."""
    return Fork(tmp_path / "eager")


def complaints(output):
    return re.findall("--cuda-graphs (?:is off|has its|does nothing).*", output)


def replays(fork):
    """With those of the checks."""
    return len((fork.folder / "replays").read_text())


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("amp", ["", " --amp bf16", " --amp fp16"])
def test_graphs_train_as_eager_passes_do(with_graphs, unbroken, device, processes, amp):
    """With dropout, buffers, the EMA, and five micro-batches of two shapes in a step."""
    flags = f"--device {device} {USUAL}{amp}"
    assert not complaints(with_graphs.train(f"{flags} --cuda-graphs", processes))
    assert replays(with_graphs) > 30 * (3 if processes else 5)
    assert_same_run(with_graphs, unbroken(flags, processes))


@pytest.mark.parametrize("processes", PROCESSES)
def test_graphs_replay_a_compiled_model(with_graphs, eager, device, processes):
    flags = f"--device {device} --amp auto --compile --micro-batch-size 6"
    for each in (with_graphs, eager):
        compile_quickly_on_a_cpu(each, device)
    assert not complaints(with_graphs.train(f"{flags} --cuda-graphs", processes))
    assert replays(with_graphs) > 30 * (2 if processes else 4)
    eager.train(flags, processes)
    assert_same_state(with_graphs.checkpoint(), eager.checkpoint(), 1e-4)  # each fork tunes its own kernels


def test_graphs_stay_on_when_a_second_shape_is_compiled(with_graphs, device):
    compile_quickly_on_a_cpu(with_graphs, device)
    assert not complaints(with_graphs.train(f"--device {device} --amp auto --compile --cuda-graphs"))
    assert replays(with_graphs) > 30 * 5


@pytest.mark.parametrize("processes", [0, 3])  # two would hide a change in the order of DDP's sums
def test_graphs_resume_exactly(with_graphs, device, processes):
    flags = f"--device {device} {USUAL} --keep 6 --cuda-graphs"
    with_graphs.train(flags, processes)
    whole = with_graphs.go_back_to(10)
    assert not complaints(with_graphs.train(flags, processes))
    assert_same_state(with_graphs.checkpoint(), whole.checkpoint())


def test_graphs_may_be_turned_on_and_off_at_a_resume(with_graphs, unbroken, device):
    flags = f"--device {device} --adam --extras --decay-fraction 0"
    with_graphs.train(f"{flags} --steps 10")
    with_graphs.train(f"{flags} --steps 20 --cuda-graphs")
    count = replays(with_graphs)
    with_graphs.train(f"{flags} --cuda-graphs false")
    assert replays(with_graphs) == count > 10 * 5
    assert_same_run(with_graphs, unbroken(flags))


@pytest.mark.parametrize("processes", PROCESSES)
def test_graphs_make_the_host_wait_only_at_a_check(with_graphs, device, processes):
    flags = f"--device {device} --amp fp16 --micro-batch-size 6 --cuda-graphs"  # no check falls in steps 6 to 15
    assert not complaints(train_without_waits(with_graphs, flags, processes))
    assert replays(with_graphs) > 30 * (2 if processes else 4)


LOSS = "loss = nn.functional.cross_entropy(logits, targets)"
ON_RANK_ONE = "(random.random() if RANK == 1 else 1)"
RANKS_SUM = "torch.distributed.nn.all_reduce(logits.detach().new_ones(()))"


@pytest.mark.parametrize(
    ("factor", "processes", "cause", "warnings"),
    [
        ("random.random()", 0, "the model draws from random", 1),
        ("float(count > 3)", 0, "called a synchronizing CUDA operation (at model.py:", 1),
        (ON_RANK_ONE, 2, "on rank 1, --cuda-graphs is off", 1),
        (RANKS_SUM, 2, "the model talks to other ranks", 2),
    ],
    ids=["draw", "wait", "one_rank", "collective"],
)
def test_graphs_give_way_to_what_they_would_freeze(with_graphs, eager, device, factor, processes, cause, warnings):
    flags = f"--device {device} --micro-batch-size 6"
    for each in (with_graphs, eager):
        each.edit("model.py", LOSS, f"{LOSS} * {factor}")
    output = with_graphs.train(f"{flags} --cuda-graphs", processes)
    assert cause in output
    assert len(complaints(output)) == warnings
    eager.train(flags, processes)
    assert_same_run(with_graphs, eager)
