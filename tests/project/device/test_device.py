"""Both scripts, unedited, on a simulated accelerator. It computes as the CPU does, so a run there is the answer."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from harness import HAS_SHIPPED_TASK, ROOT, SCRIPTS, TESTS, ZOO, Fork, assert_same_state, without_timings

HERE = Path(__file__).parent
COMPILER = shutil.which("c++")
USUAL = "--adam --extras"  # with dropout, which the device draws from its own generator
ROUNDING = 1e-5

pytestmark = [
    pytest.mark.slow,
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
        shutil.copy(SCRIPTS / "train_minimal.py", fork.folder)
        (fork.folder / "data.py").write_text("import simulated_device\n" + (task / "data.py").read_text())
        forks.append(fork)
        return fork

    monkeypatch.setenv("SIM_LIBRARY", str(library))
    yield make
    for fork in forks:
        for job in fork.jobs:
            job.kill()


def append(fork, name, source):
    with (fork.folder / name).open("a") as file:
        file.write("\n" + source)


def run(fork, script, flags, code=0, **env):
    return fork.spawn(sys.executable, script, *shlex.split(f"{fork.base} {flags}"), **env).finish(code)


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
    append(fork, "model.py", SAYS_WHERE)
    assert fork.train(f"{USUAL} --device sim{amp}").count("sampling on sim sim\n") == 3
    expected = unbroken(f"{USUAL} --device cpu")  # the device's autocast casts nothing, but its scaler is at work
    for step in (20, 30, "best"):
        assert_same_state(fork.checkpoint(step), expected.checkpoint(step), ROUNDING)
    assert_same_records(fork.records(), expected.records())
    assert {record["perf/peak_gpu_gib"] for record in fork.records()} == {1}
    assert bool(fork.checkpoint()["scaler"]) == bool(amp)


def test_the_minimal_script_agrees_with_the_cpu_and_resumes_on_either(machine):
    fork = machine()
    append(fork, "model.py", SAYS_WHERE)
    flags = f"{USUAL} --decay-fraction 0 --eval-every 2 --dropout 0"  # on a CPU, its dropout draws after the data
    run(fork, "train_minimal.py", f"{flags} --device cpu --steps 6 --out-dir unbroken")
    for device, steps in (("sim", 2), ("cpu", 4), ("sim", 6)):
        output = run(fork, "train_minimal.py", f"{flags} --device {device} --steps {steps}")
        assert f"sampling on {device} {device}\n" in output
    assert_same_state(fork.checkpoint(6), fork.checkpoint(6, "unbroken"), ROUNDING)
    assert_same_records(fork.records(), fork.records("unbroken"))


def test_the_minimal_script_seeds_the_device(machine):
    fork = machine()
    for name in ("one", "other"):
        run(fork, "train_minimal.py", f"--device sim --amp fp16 --steps 2 --out-dir {name}")
    assert_same_state(fork.checkpoint(2, "one"), fork.checkpoint(2, "other"))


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


@pytest.mark.parametrize("script", ["train.py", "train_minimal.py"])
def test_a_bad_step_stops_the_run_before_a_checkpoint_is_spoiled(machine, script):
    fork = machine()
    assert "not finite" in run(fork, script, "--device sim", code=None, FAULT="inf_loss:7:0")
    assert fork.saved_steps() == [5]


AN_AWKWARD_BATCH = """
import threading

class Witness:
    '''Pinned and moved by its own methods, which tell who called them.'''

    def __init__(self):
        self.values = torch.ones(2)

    def __setstate__(self, state):
        if threading.current_thread() is not threading.main_thread() and "BREAK_PINNING" in os.environ:
            raise ZeroDivisionError("planted")
        vars(self).update(state)

    def pin_memory(self):
        self.values = self.values.pin_memory()
        return self

    def to(self, device, **options):
        print("pinned:", self.values.is_pinned())
        return self

def build_collate(config, info, build=build_collate):
    return lambda items: build(config, info)(items) | {"wide": torch.ones(1).expand(5), "witness": Witness()}
"""


def test_workers_pin_a_batch_that_holds_an_expanded_tensor(machine, unbroken):
    fork = machine()
    append(fork, "data.py", AN_AWKWARD_BATCH)
    fork.edit("model.py", "* self.config.loss_gain", "* batch['wide'].mean()")
    output = fork.train(f"{USUAL} --device sim --workers 1")
    assert output.count("pinned: True") >= 30 * 5
    assert_same_state(fork.checkpoint(), unbroken(f"{USUAL} --device cpu").checkpoint(), ROUNDING)


def test_a_dead_pinning_thread_is_an_error_at_once(machine):
    fork = machine()
    append(fork, "data.py", AN_AWKWARD_BATCH)
    output = fork.refusal("--device sim --workers 1 --timeout 100000", BREAK_PINNING="1")
    assert "planted" in output and "error: the thread that pins" in output


@pytest.mark.parametrize("script", ["train.py", "train_minimal.py"])
def test_auto_names_the_device_that_it_passed_over(machine, script):
    fork = machine()
    append(fork, "model.py", SAYS_WHERE)
    output = run(fork, script, "--device auto --steps 1")
    assert "--device sim" in output and "sampling on cpu cpu\n" in output


@pytest.mark.skipif(not HAS_SHIPPED_TASK, reason="the shipped model has been replaced")
@pytest.mark.parametrize("script", ["train.py", "train_minimal.py"])
def test_the_shipped_model_trains_and_draws(machine, script):
    fork = machine(ROOT, base="--out-dir run --steps 2 --width 8 --depth 1 --sample-steps 1 --image-size 8")
    run(fork, script, "--device sim")
    record = fork.records()[-1]
    assert 0 < record["val/loss"] < 10 and (fork.run_dir / record["sample"]).read_bytes().startswith(b"\x89PNG")
