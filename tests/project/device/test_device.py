"""train.py, unedited, on a simulated accelerator. It computes as the CPU does, so a run there is the answer."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from harness import ROOT, TESTS, ZOO, Fork, assert_same_state, import_file, without_timings

HERE = Path(__file__).parent
COMPILER = shutil.which("c++")
USUAL = "--adam --extras"  # with dropout, which the device draws from its own generator
ROUNDING = 1e-5

pytestmark = [
    pytest.mark.skipif(not COMPILER or sys.platform != "linux", reason="needs Linux and a C++ compiler"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="auto would take the real one"),
]


@pytest.fixture(scope="session")
def library():
    """Built once for each version of the source and of torch."""
    home = Path(torch.__file__).parent
    source = HERE / "device.cpp"
    digest = hashlib.sha256(source.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()
    folder = Path(tempfile.gettempdir(), f"simulated_device_{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid(), "another user's library must not be loaded"
    path = folder / f"{digest[:16]}.so"
    with FileLock(folder / "lock"):
        if not path.exists():
            linking = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
            command = [COMPILER, "-std=c++20", "-shared", "-fPIC", source, f"-I{home}/include", *linking]
            subprocess.run([*command, "-o", folder / "partial"], check=True)
            (folder / "partial").rename(path)
    return path


@pytest.fixture
def machine(library, tmp_path, monkeypatch):
    """Makes a fork whose data.py first imports the device, as one imports the package of a real one."""
    forks = []

    def make(task=TESTS / "task", **options):
        fork = Fork(tmp_path / f"fork{len(forks)}", task, **options)
        shutil.copy(HERE / "simulated_device.py", fork.folder)
        (fork.folder / "data.py").write_text("import simulated_device\n" + (task / "data.py").read_text())
        forks.append(fork)
        return fork

    monkeypatch.setenv("SIM_LIBRARY", str(library))
    yield make
    for fork in forks:
        for job in fork.jobs:
            job.kill()


def assert_same_records(records, expected):
    for record, other in zip(without_timings(records), without_timings(expected), strict=True):
        numbers = {key: value for key, value in other.items() if isinstance(value, float)}
        close = {key: pytest.approx(value, 1e-3, ROUNDING) for key, value in numbers.items()}
        assert {key: record[key] for key in other} == other | close


SAYS_WHERE = """
def save_sample(model, batch, stem, save=save_sample):
    print("sampling on", next(model.parameters()).device.type, batch["number"].device.type)
    return save(model, batch, stem)
"""


def test_the_device_refuses_to_mix_with_the_cpu(machine):
    fork = machine()
    fork.edit("model.py", "return {\n", "return {\n            'mixed': (logits + torch.ones(3)).sum(),\n")
    assert "Expected all tensors to be on the same device" in fork.train("--device sim", code=None)


@pytest.mark.parametrize("amp", ["", " --amp fp16"])
def test_steps_validation_samples_and_background_saves_agree_with_the_cpu(machine, unbroken, amp):
    fork = machine()
    fork.append("model.py", SAYS_WHERE)
    assert fork.train(f"{USUAL} --device sim{amp}").count("sampling on sim sim\n") == 3
    expected = unbroken(f"{USUAL} --device cpu")  # the device's autocast casts nothing, but its scaler is at work
    for step in (20, 30, "best"):
        assert_same_state(fork.checkpoint(step), expected.checkpoint(step), ROUNDING)
    assert_same_records(fork.records(), expected.records())
    assert {record["perf/peak_gpu_gib"] for record in fork.records()} == {1}
    assert ("loss_scale" in fork.checkpoint()["bad_steps"]) == bool(amp)


def test_a_run_moves_to_a_machine_without_the_device_and_back(machine, unbroken):
    fork = machine()
    flags = f"{USUAL} --keep 6"
    fork.train(f"{flags} --device sim")
    fork.go_back_to(10)
    fork.edit("data.py", "import simulated_device\n", "# no device\n")
    fork.train(f"{flags} --device auto")
    for step in (25, 30, "best"):
        name = step if step == "best" else f"step_{step:08d}"
        (fork.run_dir / f"checkpoints/{name}.pt").unlink(missing_ok=True)
    fork.edit("data.py", "# no device\n", "import simulated_device\n")
    fork.train(f"{flags} --device sim")
    assert ["perf/peak_gpu_gib" in record for record in fork.records() if "val/loss" in record] == [True, False, True]
    assert_same_state(fork.checkpoint(), unbroken(f"{USUAL} --device cpu").checkpoint(), ROUNDING)


def test_bad_steps_are_skipped_as_on_the_cpu(machine):
    fork = machine(TESTS / "zoo", base=f"{ZOO} --train-size 48 --nan 5 --skip-bad-steps 2")
    fork.train("--device sim")
    fork.train("--device cpu --out-dir expected")
    assert sum(record["skipped_steps"] for record in fork.records()) == 2  # one in each epoch
    assert_same_state(fork.checkpoint(8), fork.checkpoint(8, "expected"), ROUNDING)
    assert_same_records(fork.records(), fork.records("expected"))


def test_a_bad_step_stops_the_run_before_a_checkpoint_is_spoiled(machine):
    fork = machine()
    assert "not finite at step 7" in fork.refusal("--device sim", FAULT="inf_loss:7:0")
    assert fork.saved_steps() == [5]


def test_an_fp16_overflow_never_reaches_the_optimizer(machine):
    """A fused one on mps would make the update all the same."""
    fork = machine()
    fork.train(f"{USUAL} --device sim --amp fp16 --steps 10", FAULT="nan_gradient:4:0")
    assert fork.checkpoint(10)["optimizer"]["param_groups"][0]["steps_done"] == 3
    assert sum(record["skipped_steps"] for record in fork.records()) == 7  # the fault lasts until an update


AWKWARD_BATCHES = """
def to(tensor, *arguments, to=torch.Tensor.to, **options):
    if options.get("non_blocking"):
        print("without waiting, from", "pinned" if tensor.is_pinned() else "ordinary", "memory")
    return to(tensor, *arguments, **options)

torch.Tensor.to = to

def build_collate(config, info, build=build_collate):
    return lambda items: build(config, info)(items) | {"wide": torch.ones(1).expand(5)}
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_copied_without_waiting_and_only_from_pinned_memory(machine, unbroken, workers):
    fork = machine()
    fork.append("data.py", AWKWARD_BATCHES)
    fork.edit("model.py", "* self.config.loss_gain", "* batch['wide'].mean()")
    output = fork.train(f"{USUAL} --device sim --workers {workers}")
    assert output.count("from pinned memory") >= 30 * 5 * 5  # steps, micro-batches and tensors
    assert "from ordinary memory" not in output
    assert_same_state(fork.checkpoint(), unbroken(f"{USUAL} --device cpu").checkpoint(), ROUNDING)


COUNTING_READS = """
from torch.utils._python_dispatch import TorchDispatchMode

class Reads(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        from_device = any(isinstance(each, torch.Tensor) and not each.is_cpu for each in arguments)
        if from_device and (result.is_cpu if isinstance(result, torch.Tensor) else isinstance(result, (int, float))):
            print("a wait after update", current_step() - 1 if optimizers else 0)
        return result

Reads().__enter__()
"""


def test_the_host_waits_for_the_device_only_at_records(machine):
    fork = machine()
    fork.append("model.py", COUNTING_READS)
    output = fork.train(f"{USUAL} --device sim --steps 8 --log-every 4 --save-every 0")
    assert {line.split()[-1] for line in output.splitlines() if "a wait" in line} - {"0"} == {"4", "8"}


ALL_ON_THE_DEVICE = """
def get_on_device(self, index, get=Sequences.__getitem__):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("sim"), get(self, index))

Sequences.__getitem__ = get_on_device

def build_datasets(config, build=build_datasets):
    train, val, info = build(config)
    return train, val, info | {"mean": torch.ones(3, device="sim")}
"""


def test_the_data_and_its_info_may_live_on_the_device(machine, unbroken):
    fork = machine()
    fork.append("data.py", ALL_ON_THE_DEVICE)
    fork.train(f"{USUAL} --device sim")
    fork.go_back_to(25)
    fork.train(f"{USUAL} --device sim")
    assert_same_state(fork.checkpoint(), unbroken(f"{USUAL} --device cpu").checkpoint(), ROUNDING)


def test_first_weights_frozen_weights_and_scoring_agree_with_the_cpu(machine, unbroken):
    fork = machine()
    flags = f"{USUAL} --init-from {unbroken(f'{USUAL} --device cpu').run_dir} --save-frozen=false --steps 10"
    fork.train(f"{flags} --device cpu --out-dir expected")
    fork.train(f"{flags} --device sim --background-saves=false")
    fork.go_back_to(5)
    fork.train(f"{flags} --device sim")
    assert_same_state(fork.checkpoint(10), fork.checkpoint(10, "expected"), ROUNDING)
    fork.train("--eval-only --device sim")
    assert fork.records("run/eval")[0]["val/loss"] == pytest.approx(fork.records("expected")[-1]["val/loss"], 1e-4)


def test_a_device_that_is_not_there_is_refused(machine):
    fork = machine()
    assert "use auto, cpu or sim" in fork.refusal("--device mps")
    assert "there is no sim:1" in fork.refusal("--device sim:1")
    assert "running on 1 x cpu" in fork.train("--device auto --steps 1")


def test_the_shipped_model_trains_and_draws(machine):
    fork = machine(ROOT, base="--out-dir run --steps 2 --width 8 --depth 1 --sample-steps 1 --image-size 8")
    fork.train("--device sim")
    record = fork.records()[-1]
    assert 0 < record["val/loss"] < 10 and (fork.run_dir / record["sample"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", ["--amp fp16", "--skip-bad-steps 1", "--amp fp16 --skip-bad-steps 1"])
def test_fp16_and_skipping_wait_once_in_a_step(machine, flags):
    """With five micro-batches, each of which has a tensor for its weight."""
    fork = machine()
    fork.append("model.py", COUNTING_READS)
    output = fork.train(f"{USUAL} --device sim --steps 8 --log-every 0 --save-every 0 {flags}")
    assert [output.count(f"a wait after update {done}\n") for done in range(2, 7)] == [1] * 5


@pytest.mark.parametrize(("flags", "waits"), [("", 0), ("--amp fp16", 1)])
def test_the_gans_step_waits_as_often_as_the_plain_one(machine, flags, waits):
    fork = machine()
    import_file(ROOT / "examples/run.py").make_fork("gan", fork.folder)
    for name in ("model.py", "data.py"):  # of a GAN without convolutions, which the device lacks
        shutil.copy(TESTS / "stored/c259f36" / name, fork.folder)
    fork.edit("model.py", "SGD(model.parameters(), lr, momentum=0.9,", "AdamW(model.parameters(), lr, fused=True,")
    fork.append("data.py", "import simulated_device")
    fork.append("model.py", COUNTING_READS.replace("current_step() - 1 if optimizers else 0", "len(updates)"))
    fork.append("model.py", "updates = []")
    fork.edit("train.py", "        accum_log(log, metrics)\n\n", '        sys.modules["model"].updates.append(1)\n')
    output = fork.train(f"--device sim --steps 5 --batch-size 4 {flags}", base="--out-dir run")
    assert [output.count(f"a wait after update {done}\n") for done in (2, 3)] == [waits] * 2


def test_a_mean_over_nothing_counts_for_nothing(machine):
    fork = machine(TESTS / "zoo", base=f"{ZOO} --skip-bad-steps 10")
    masked = '"loss": (errors * (mask := batch["number"] % 4 > 0)).sum() / mask.sum(), "weight": mask.sum(), "old":'
    fork.edit("model.py", '"loss":', masked)
    fork.train("--device sim --micro-batch-size 1")
    fork.train("--device cpu --micro-batch-size 12 --out-dir whole")
    assert_same_state(fork.checkpoint(8), fork.checkpoint(8, "whole"), ROUNDING)


NEW_MEMORY = """
from torch.utils._python_dispatch import TorchDispatchMode

class Largest(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        is_new = not operator._schema.returns or not operator._schema.returns[0].alias_info
        if is_new and isinstance(result, torch.Tensor) and not result.is_cpu:
            print("new on the device:", result.nbytes)
        return result
"""


@pytest.mark.parametrize("decay", [0, 0.9])
def test_validation_copies_no_weight_on_the_device(machine, decay):
    fork = machine(TESTS / "zoo", base=f"{ZOO} --steps 1 --device sim --kind tied --width 512 --ema-decay {decay}")
    fork.append("model.py", NEW_MEMORY)
    watched = 'with sys.modules["model"].Largest(): record |= validate('
    fork.edit("train.py", "record |= validate(", watched)
    sizes = [int(line.split()[-1]) for line in fork.train().splitlines() if line.startswith("new on the device")]
    assert 0 < max(sizes) < 512 * 512


MOVING = """
import simulated_device, torch, collections
from torch.nn.utils.rnn import pack_sequence
from plumbing.moving import move

def to(tensor, *arguments, to=torch.Tensor.to, **options):
    if options.get("non_blocking") and tensor.is_pinned():
        print("pinned", tensor.untyped_storage().nbytes())
    return to(tensor, *arguments, **options)

torch.Tensor.to = to

class Encoding(collections.UserDict):
    def to(self, device, *, non_blocking=False):
        return Encoding(ids=self["ids"].to(device, non_blocking=non_blocking), stays=self["stays"])

tokens = torch.arange(10**6).view(4, -1)
packed = pack_sequence([torch.ones(3), torch.ones(2)])
batch = {"slice": tokens[:, :5], "inner": (packed, Encoding(ids=torch.ones(3), stays=torch.ones(2)))}
moved = move(batch, "sim")
assert torch.equal(moved["slice"].cpu(), tokens[:, :5])
packed, encoding = moved["inner"]
print(*(each.device.type for each in (packed.data, packed.batch_sizes, encoding["ids"], encoding["stays"])))
"""


def test_a_slice_pins_only_itself_and_what_has_its_own_way_to_move_takes_it(machine):
    assert machine().python(MOVING).splitlines() == ["pinned 160", "pinned 12", "sim cpu sim cpu"]


def test_a_device_tensor_in_info_reaches_other_ranks_from_the_host(machine):
    fork = machine()
    fork.append("data.py", ALL_ON_THE_DEVICE)
    fork.edit(
        "train.py", "    batches = splits.train\n", '    batches = splits.train; print(header["info"], splits.info)\n'
    )
    assert "tensor([1., 1., 1.])} {'classes': 3, 'mean': tensor([1., 1., 1.], device" in fork.train(
        "--device sim --steps 1"
    )
