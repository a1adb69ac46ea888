"""The shipped model, on the shipped data."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

import data
import model
from harness import BARE, ROOT, Fork

FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_the_true_velocity_has_no_loss_and_its_samples_are_the_image():
    """With one image in the data, the velocity at any point is known: straight to it, in the time that is left."""
    torch.manual_seed(0)
    image = torch.rand(3, 8, 8) * 2 - 1
    network = model.build_model(model.ModelConfig(), {"classes": ["one"], "channels": 3, "image_size": 8})
    network.velocity = lambda points, time, labels: (image - points) / (1 - time[:, None, None, None])
    labels = torch.zeros(16, dtype=torch.long)
    images = image.expand(16, -1, -1, -1)
    assert network({"image": images, "label": labels})["loss"] < 1e-8
    torch.testing.assert_close(network.sample(labels), images)


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_it_learns_clothes_on_two_processes(tmp_path):
    fork = Fork(tmp_path, ROOT)
    fork.train(
        f"--data {FASHION} --steps 100 --batch-size 32 --log-every 10 --warmup-steps 10 --sample-steps 2", 2, base=BARE
    )
    first, *_, last = fork.records()
    assert last["train/loss"] < 0.6 * first["train/loss"]
    with Image.open(fork.run_dir / last["sample"]) as grid:
        assert (grid.mode, grid.size) == ("L", (8 * 30, 10 * 30))


def test_colour_shapes_at_another_size(tmp_path):
    fork = Fork(tmp_path, ROOT)
    output = fork.train("--steps 3 --image-size 12 --patch-size 3 --sample-steps 2 --amp bf16", base="--out-dir run")
    assert "run/samples/step_00000003.png" in output and "run/checkpoints/step_00000003.pt" in output
    with Image.open(fork.run_dir / fork.records()[-1]["sample"]) as grid:
        assert (grid.mode, grid.size) == ("RGB", (8 * 14, 5 * 14))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_attention_is_fused_and_the_host_never_waits():
    network = model.build_model(model.ModelConfig(), data.build_datasets(data.DataConfig())[2]).cuda()
    batch = {"image": torch.randn(4, 3, 24, 24).cuda(), "label": torch.arange(4).cuda()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]), torch.autocast("cuda"):
            network(batch)["loss"].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert network.to_patch.weight.grad.norm() > 0


@pytest.mark.parametrize(("flags", "message"), [({"patch_size": 5}, "--patch-size 5"), ({"heads": 3}, "--heads 3")])
def test_sizes_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(SystemExit, match=message):
        model.build_model(model.ModelConfig(**flags), data.build_datasets(data.DataConfig())[2])
