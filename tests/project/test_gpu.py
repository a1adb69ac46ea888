"""What only a GPU can show. TEST_DEVICE=cuda moves the other tests there too.

Each test also has a case on the CPU, so that a fault in its own set-up shows without a GPU.
"""

import json

import pytest
import torch

from harness import ROOT, assert_same_run, assert_same_state, import_file, start_nodes

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROCESSES = [0, 2]
USUAL = "--adam --extras"  # tests with the same flags share their unbroken run
ONE_RECORD = "--log-every 30 --eval-every 0 --save-every 0"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


WAITS_ARE_ERRORS = """
def set_sync_debug_mode(mode, set_mode=torch.cuda.set_sync_debug_mode, synchronize=torch.cuda.synchronize):
    print("waits:", mode)
    torch.cuda.synchronize = None if mode == "error" else synchronize  # torch's mode lets this one pass
    if torch.cuda.is_initialized():
        set_mode(mode)

torch.cuda.set_sync_debug_mode = set_sync_debug_mode
"""


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("options", ["--amp off", "--amp bf16 --workers 1"])
def test_the_host_never_waits_between_records(fork, device, processes, options):
    """A wait for the GPU is an error in steps 6 to 15."""
    fork.append("model.py", WAITS_ARE_ERRORS)
    output = fork.train(f"--device {device} {options} {USUAL} {ONE_RECORD}", processes, FAULT="forbid_sync:5:0")
    assert "waits: error" in output and "waits: default" in output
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
    fork.append("data.py", EXAMPLES_ON_THE_DEVICE)
    fork.train(flags, PLACE=device)
    assert_same_run(fork, unbroken(flags))


def test_a_node_that_has_lost_its_gpu_is_named(fork, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    has_gpu = device == "cuda"
    nodes = start_nodes([fork, fork], "--device auto", envs=[{} if has_gpu else hidden, hidden])
    output = "".join(node.finish(None if has_gpu else 0) for node in nodes)
    assert ("check each node's driver" in output) == has_gpu


WITHOUT_KERNELS = """
import functools
torch.compile = functools.partial(torch.compile, backend="aot_eager")
"""


@pytest.mark.parametrize("processes", PROCESSES)
def test_compile_settles(fork, device, processes):
    """Validation and saves cause no recompile."""
    if device == "cpu":
        fork.append("model.py", WITHOUT_KERNELS)
    fork.train(f"--device {device} --amp auto --compile", processes, FAULT="forbid_recompile:2:0")
    assert fork.records()[-1]["train/loss"] < fork.records()[0]["train/loss"]


# Saves

A_LATE_WRITE = """
def save_late(content, file, save=torch.save, **options):
    if isinstance(content, dict) and content.get("step") == 5:
        while current_step() < 10:  # this never ends if the loop waits for the write
            time.sleep(0.01)
        tensors = [*content["model"].values(), *content["ema"].values(), content["optimizer"]["state"][0]["exp_avg"]]
        print("written from:", *{t.device.type for t in tensors})
    save(content, file, **options)

torch.save = save_late
"""


@pytest.mark.parametrize("processes", PROCESSES)
def test_a_save_holds_its_own_step_while_training_goes_on(fork, unbroken, device, processes):
    flags = f"--device {device} --adam --extras --keep 6"
    fork.append("model.py", A_LATE_WRITE)
    assert "written from: cpu\n" in fork.train(flags, processes)
    in_the_loop = unbroken(f"{flags} --background-saves false", processes)
    for step in (5, 10, 30, "best"):
        assert_same_state(fork.checkpoint(step), in_the_loop.checkpoint(step))


# --cuda-graphs

# A CPU has no graphs. There, as under torch's own, what a compiled pass gives is lost when the next one is marked.
OUTPUTS_DO_NOT_LAST = """
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

outputs = []

def noting_outputs(graph, example_inputs):
    def run(*inputs):
        results = graph(*inputs)
        given = {each.untyped_storage().data_ptr() for each in inputs if isinstance(each, torch.Tensor)}
        tensors = [each for each in results if isinstance(each, torch.Tensor)]
        outputs.extend(each.data for each in tensors if each.untyped_storage().data_ptr() not in given)
        return results

    return make_boxed_func(run)

def overwrite_outputs():
    print("overwriting" if outputs else "")
    while outputs:
        outputs.pop().untyped_storage().fill_(255)

def compile_like_graphs(net, mode, compile=torch.compile):
    assert mode == "reduce-overhead"
    return compile(net, backend=aot_autograd(fw_compiler=noting_outputs))

torch.compile = compile_like_graphs
torch.compiler.cudagraph_mark_step_begin = overwrite_outputs
"""
COUNTING_REPLAYS = """
import torch._inductor.config
torch._inductor.config.triton.cudagraph_or_error = True

def replay(graph, replay=torch.cuda.CUDAGraph.replay):
    print("overwriting")
    replay(graph)

torch.cuda.CUDAGraph.replay = replay
"""
WITH_BUFFERS = "--extras --micro-batch-size 6 --lr 0.01"


@pytest.fixture
def graphed(fork, device):
    fork.edit("model.py", "self.passes = self.passes + 1", "self.passes += 1")  # a graph's output cannot be kept
    fork.append("model.py", OUTPUTS_DO_NOT_LAST if device == "cpu" else COUNTING_REPLAYS)
    return fork


@pytest.mark.parametrize(("processes", "amp"), [(0, "off"), (2, "off"), (2, "fp16")])
def test_graphs_accumulate_as_eager_passes_do(graphed, unbroken, device, processes, amp):
    """Four micro-batches in a step, with statistics that the model makes. Compiled dropout draws other numbers."""
    flags = f"--device {device} --amp {amp} --dropout 0 {WITH_BUFFERS}"
    assert graphed.train(f"{flags} --cuda-graphs", processes).count("overwriting") > 100
    eager = unbroken(flags, processes)
    tolerance = 1e-4 if amp == "off" else 1e-2
    assert_same_state(graphed.checkpoint(), eager.checkpoint(), tolerance)
    for record, expected in zip(graphed.records(), eager.records(), strict=True):
        for key in ("train/loss", "train/items", "train/highest"):
            assert record[key] == pytest.approx(expected[key], tolerance), key


@pytest.mark.parametrize("processes", [0, 3])  # two would hide a change in the order of DDP's sums
def test_graphs_resume_exactly(graphed, device, processes):
    flags = f"--device {device} --adam {WITH_BUFFERS} --keep 6 --cuda-graphs"
    graphed.train(flags, processes)
    whole = graphed.go_back_to(10)
    graphed.train(flags, processes)
    assert_same_run(graphed, whole)


def test_graphs_run_through_torchs_own_compiler(fork, unbroken, device):
    """With micro-batches of two sizes. On a CPU it builds kernels, and no graphs."""
    flags = f"--device {device} --dropout 0"
    fork.train(f"{flags} --cuda-graphs")
    assert_same_state(fork.checkpoint(), unbroken(flags).checkpoint(), 1e-4)


# Precision, memory and overlap

WIDE_HEAD = """
def predict(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return self.head(self.backbone(x))[:, 0]

Regressor.predict = predict
"""


@pytest.mark.parametrize("flag", ["--compile", "--cuda-graphs"])
def test_a_layer_that_turns_autocast_off_keeps_its_precision_when_compiled(zoo, device, flag):
    without_kernels = 'torch.compile = lambda net, mode, compile=torch.compile: compile(net, backend="aot_eager")'
    zoo.append("model.py", WIDE_HEAD + (without_kernels if device == "cpu" else ""))
    flags = f"--device {device} --amp bf16 --steps 1 --lr 1"
    zoo.train(f"{flags} {flag}")
    zoo.train(f"{flags} --out-dir eager")
    assert_same_state(zoo.checkpoint(1), zoo.checkpoint(1, "eager"), 1e-5)


PEAK_OF_VALIDATION = """
def measured(*arguments, validate=validate):
    if not torch.cuda.is_initialized():
        return validate(*arguments) | {"added": 0}
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return validate(*arguments) | {"added": torch.cuda.max_memory_allocated() - before}

validate = measured
SECTIONS = """


def test_validation_adds_no_memory_for_weights(zoo, device):
    zoo.edit("train.py", "\nSECTIONS = ", PEAK_OF_VALIDATION)
    zoo.train(f"--device {device} --kind tied --width 2048 --steps 1 --lr 0")
    assert zoo.records()[-1]["added"] < 2048 * 2048  # a quarter of the largest weight


AWKWARD_BATCH = """
def build_collate(config, info):
    def collate(items):
        batch = torch.utils.data.default_collate(items)
        packed = torch.nn.utils.rnn.pack_sequence(list(batch["x"][:, :, None]))
        return batch | {"x": batch["x"].repeat(1, 1000)[:, :4], "inner": {"packed": packed}}

    return collate

def build_datasets(config, build=build_datasets):
    return *build(config)[:2], {"mean": torch.ones(3, device=os.environ["PLACE"])}
"""


@pytest.mark.parametrize("processes", PROCESSES)
def test_slices_packed_sequences_and_a_device_tensor_in_info(zoo, device, processes):
    zoo.train(f"--device {device} --out-dir plain", processes)
    zoo.append("data.py", AWKWARD_BATCH)
    check = 'packed = batch["inner"]["packed"]; assert packed.batch_sizes.is_cpu and packed.data.device == guess.device'
    zoo.edit("model.py", "        errors = ", f"        {check}\n        errors = ")
    zoo.train(f"--device {device}", processes, PLACE=device)
    assert_same_state(zoo.checkpoint(8), zoo.checkpoint(8, "plain"), 1e-6)


WAITS_ARE_SHOWN = """
import warnings
warnings.simplefilter("always")

def set_sync_debug_mode(mode, set_mode=torch.cuda.set_sync_debug_mode):
    if torch.cuda.is_initialized():
        set_mode("warn" if mode == "error" else mode)

torch.cuda.set_sync_debug_mode = set_sync_debug_mode
"""


@pytest.mark.parametrize("options", ["--amp fp16", "--skip-bad-steps 1"])
def test_fp16_and_skipping_wait_once_in_a_step(fork, device, options):
    fork.append("model.py", WAITS_ARE_SHOWN)
    output = fork.train(f"--device {device} {options} {USUAL} {ONE_RECORD}", FAULT="forbid_sync:5:0")
    assert output.count("called a synchronizing CUDA operation") == (10 if device == "cuda" else 0)


def test_the_gans_step_never_waits(fork, device):
    import_file(ROOT / "examples/run.py").make_fork("gan", fork.folder)
    fork.append("model.py", WAITS_ARE_ERRORS)
    watching = 'torch.cuda.set_sync_debug_mode("error" if 2 < step < 5 else "default")'
    fork.edit("train.py", "        bad_steps.begin()\n", f"        bad_steps.begin(); {watching}\n")
    flags = f"--out-dir run --device {device} --amp off --steps 5 --image-size 8 --width 4"
    assert fork.train(flags, base="").count("waits: error") == 2


LATE_EMBEDDING = """
class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
        self.embedding = nn.Embedding(2000, 512)

    def forward(self, batch):
        x = self.embedding(batch["number"])
        if self.training and RANK == 0:
            x.register_hook(lambda _: print("event: blocks done"))
        return self.blocks(x).square().mean()

def noting(state, bucket):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    if RANK == 0:
        print("event: all-reduce")
    return allreduce_hook(state, bucket)

def build_model(config, info):
    return Late()
"""


def test_an_all_reduce_starts_before_the_backward_pass_reaches_a_late_embedding(zoo, device):
    zoo.append("model.py", LATE_EMBEDDING)
    hook = 'replicas.ddp.register_comm_hook(None, sys.modules["model"].noting)'
    zoo.edit("train.py", "    optimizers = {", f"    {hook}\n    optimizers = {{")
    output = zoo.train(f"--device {device} --steps 1 --micro-batch-size 6", 2)
    assert output.index("event: all-reduce") < output.index("event: blocks done")
