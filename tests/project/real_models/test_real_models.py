"""Validating, sampling and resuming leave other people's models with the weights of a plain loop that does none."""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

from harness import BARE, Fork, import_file
from plumbing.data.order import examples_at
from plumbing.seeds import FORWARD, SETUP, seed_all

pytest.importorskip("peft")
HERE = Path(__file__).parent
models, data = import_file(HERE / "model.py"), import_file(HERE / "data.py")
STEPS, RATE = 6, 0.02
FLAGS = f"{BARE} --batch-size 8 --micro-batch-size 4 --lr {RATE} --warmup-steps 0 --decay-fraction 0 --max-grad-norm 0"
FLAGS += " --eval-every 2 --amp off --device cpu"
EACH_MODEL = """
import sys, model, train
for name in model.MODELS:
    train.main([*sys.argv[1:], "--name", name, "--out-dir", name])
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One process starts all the runs and another resumes them, since the imports take longer than the steps."""
    fork = Fork(tmp_path_factory.mktemp("real_models"), HERE)
    for steps in (3, STEPS):
        fork.spawn(sys.executable, "-c", EACH_MODEL, *FLAGS.split(), "--steps", steps, HF_HUB_OFFLINE="1").finish()
    return fork


@pytest.fixture(autouse=True)
def one_thread():
    """As the runs have, so that they round alike."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", models.MODELS)
def test_the_weights_are_a_plain_loops_and_the_score_is_the_saved_emas(trained, name):
    train_set, val_set, _ = data.build_datasets(None)
    seed_all(0, SETUP, FORWARD, "cpu")
    model = models.Wrapped(name).train()
    optimizer = models.build_optimizer(model, None, RATE, 0)
    for step in range(STEPS):
        optimizer.zero_grad()
        for number in (2 * step, 2 * step + 1):
            batch = default_collate([train_set[index] for index in examples_at(0, len(train_set), 4 * number, 4)])
            seed_all(0, number, FORWARD, "cpu")
            (model(batch) / 2).backward()
        optimizer.step()
    saved = trained.checkpoint(STEPS, name)
    torch.testing.assert_close(dict(saved["model"]), dict(model.state_dict()), rtol=0, atol=0)

    fresh = models.Wrapped(name)
    fresh.load_state_dict(saved["ema"])
    with torch.no_grad():
        score = fresh.eval()(default_collate(val_set)).item()
    records = trained.records(name)
    assert [record["step"] for record in records if "val/loss" in record] == [2, 3, 4, 6]
    assert records[-1]["val/loss"] == pytest.approx(score, abs=1e-5)
