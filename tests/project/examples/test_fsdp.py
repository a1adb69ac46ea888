"""examples/fsdp, on the template's own model and data."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from harness import BARE, ROOT, Fork, import_file, without_timings

STORED = Path(__file__).parent / "format_1_fsdp"
FLAGS = "--image-size 8 --width 16 --depth 2 --sample-steps 2 --batch-size 72 --micro-batch-size 12 --lr 1e-2 --keep 1"
FLAGS += " --warmup-steps 0 --decay-fraction 0 --log-every 2 --eval-every 2 --max-grad-norm 0.3 --amp off"


@pytest.fixture
def sharded(fork):
    import_file(ROOT / "examples/run.py").make_fork("fsdp", fork.folder)
    fork.base = BARE
    return fork


def test_it_matches_the_plain_run_across_a_change_of_process_count(sharded, tmp_path):
    plain = Fork(tmp_path / "plain", ROOT, BARE)
    plain.train(f"{FLAGS} --steps 8")
    sharded.train(f"{FLAGS} --steps 4", 2)
    sharded.train(f"{FLAGS} --steps 8", 3)
    for record, expected in zip(without_timings(sharded.records()), without_timings(plain.records()), strict=True):
        assert record == pytest.approx(expected, abs=1e-4)
    saved = sharded.checkpoint(8)
    assert "sharded" in saved["ema"]["position"] and "sharded" in saved["optimizer"]["state"][0]["exp_avg"]
    named = {sharded.checkpoint(name)["shards"] for name in (4, 8, "best")}
    assert {path.name for path in sharded.run_dir.glob("checkpoints/shards/*")} == named

    sharded.train(f"{FLAGS} --init-from run --out-dir second --steps 1 --lr 0", 2)
    assert sharded.records("second")[0]["val/loss"] == pytest.approx(plain.records()[-1]["val/loss"], abs=1e-4)


def test_a_sharded_run_of_the_first_release_goes_on_to_its_own_end(sharded):
    """That release stored it on two processes. Never make it again."""
    shutil.copytree(STORED / "run", sharded.run_dir)
    sharded.train("--steps 8", 2)
    expected = json.loads((STORED / "last_record.json").read_text())
    assert {key: sharded.records()[-1][key] for key in expected} == pytest.approx(expected, abs=1e-5)

    sharded.train("--init-from run --out-dir second --eval-only", 2)
    assert sharded.records("second/eval")[0]["val/loss"] == pytest.approx(expected["val/loss"], abs=1e-5)
    assert list(sharded.folder.glob("second/eval/*.png"))

    shards = sharded.run_dir / "checkpoints/shards" / sharded.checkpoint(8)["shards"]
    (shards / "__1_0.distcp").write_bytes(b"")
    assert "delete that file to fall back" in sharded.refusal("--steps 10", 2)


def test_uneven_micro_batches_are_refused(sharded):
    assert "cannot share 3 micro-batches evenly" in sharded.refusal("--batch-size 6 --micro-batch-size 2", 2)


def test_a_sharded_checkpoint_runs_no_code(tmp_path):
    class RunsCode:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(RunsCode()))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        import_file(ROOT / "examples/fsdp/sharding.py").PlainReader(tmp_path).read_metadata()


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("amp", ["off", "bf16"])
def test_it_resumes_from_a_periodic_checkpoint_with_no_validation_set(sharded, device, amp):
    sharded.edit("data.py", "Shapes(range(50_000, 50_500), size)", "None")
    flags = (
        f"{FLAGS} --steps 4 --save-every 2 --keep 2 --batch-size 8 --micro-batch-size 2 --amp {amp} --device {device}"
    )
    sharded.train(flags, 2)
    whole = sharded.go_back_to(2)
    sharded.train(flags, 2)
    assert without_timings(sharded.records()) == without_timings(whole.records())


ON_EIGHT_FAKE_RANKS = """
import sys, types, torch, sharding
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

device = sys.argv[1]
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(256, 256) for _ in range(16))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.sum()

model = Net()
count = sum(parameter.numel() for parameter in model.parameters())
mesh = sharding.init_device_mesh(device, (8,))
shards = sharding.Shards(types.SimpleNamespace(compile=False), model, mesh, "bf16")
kept = []
with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
    with torch.autocast(device, torch.bfloat16):
        loss = shards.ddp(lambda net: net(torch.ones(1, 256, device=device)))
print(sum(tensor.untyped_storage().nbytes() for tensor in kept) / count)
"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_forward_pass_under_amp_leaves_no_whole_copy_of_the_weights(sharded, device):
    output = sharded.spawn(sys.executable, "-c", ON_EIGHT_FAKE_RANKS, device).finish()
    assert 0 < float(output.split()[-1]) < 0.15  # bytes for each parameter
