"""train_minimal.py, in a folder with nothing but the three files that it imports."""

import dataclasses
import json
import shlex
import shutil
import sys

import pytest
import torch

from harness import BASE, SCRIPTS, TORCHRUN, Fork, assert_same_state, import_file, snippets

WHOLE_SET = "--train-size 24 --dropout 0 --augment 0 --steps 6"
FIELDS = """flaw: str = ""
    width: int = 99
    limits: tuple[float, float] | None = None
    note: str | None = None"""
DIES_IN_A_SAVE = """LONGEST = 6
whole_save = torch.save


def save(content, path):
    whole_save(content, path)
    if content["step"] == 10 and "TRACE" not in os.environ:
        os.truncate(path, 100)
        os._exit(1)


torch.save = save"""
ODD_MODEL = """

def build_model(config, info):
    model = Tagger(config, info["classes"]).eval()  # as a pretrained one arrives
    model.norm.requires_grad_(False)
    model.tied = model.layers[0]
    model.register_forward_hook(lambda _, batch, out: out | {"logits": torch.ones(5, 3), "text": "a", "none": None})
    model.register_forward_hook(lambda _, batch, out: out | {"drops": float(model.layers[2].training)})
    return model


def build_optimizer("""


class Minimal(Fork):
    def __init__(self, folder):
        super().__init__(folder)
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
        (folder / "train.py").unlink()

    def train(self, flags="", processes=0, code=0, base=BASE, **env):
        launcher = [*TORCHRUN, "--standalone", f"--nproc-per-node={processes}"] if processes else [sys.executable]
        return self.spawn(*launcher, "train_minimal.py", *shlex.split(f"{base} {flags}"), **env).finish(code)

    def refusal(self, *args, **kwargs):
        output = self.train(*args, code=None, **kwargs)
        assert "Traceback" not in output, output
        return output


@pytest.fixture
def minimal(tmp_path):
    yield (fork := Minimal(tmp_path / "minimal"))
    for job in fork.jobs:
        job.kill()


def test_it_is_short_and_its_settings_are_those_of_train(train, minimal):
    assert len((SCRIPTS / "train_minimal.py").read_text().splitlines()) <= 240
    ours = dataclasses.asdict(import_file(SCRIPTS / "train_minimal.py").TrainConfig())
    theirs = dataclasses.asdict(train.TrainConfig())
    assert list(ours.items()) == [(name, value) for name, value in theirs.items() if name in ours]


@pytest.mark.parametrize("processes", [0, 2])
def test_both_scripts_agree_on_ragged_targets(minimal, unbroken, processes):
    minimal.train(WHOLE_SET, processes)
    other = unbroken(WHOLE_SET)
    assert_same_state(minimal.checkpoint(6), other.checkpoint(6), tolerance=1e-5)
    for ours, theirs in zip(minimal.records(), other.records(), strict=True):
        assert ours == pytest.approx({key: theirs[key] for key in ours}, abs=1e-5)
    assert ours["val/items"] == 17 and {"train/loss", "val/loss", "grad_norm", "lr", "sample"} <= ours.keys()
    assert json.loads((minimal.run_dir / ours["sample"]).read_text())["numbers"] == list(range(1000, 1008))


@pytest.mark.parametrize(
    ("flags", "before", "after", "tolerance"),
    [
        ("--amp fp16 --adam", 0, 0, 0),
        ("--extras", 2, 2, 0),
        ("", 0, 2, 1e-5),
        pytest.param("", 3, 3, 1e-5, marks=pytest.mark.slow),
        pytest.param("--amp bf16 --compile --steps 10", 0, 0, 0, marks=pytest.mark.slow),
    ],
)
def test_a_resume_gives_the_unbroken_run(minimal, flags, before, after, tolerance):
    minimal.train(flags, before)
    records, last = minimal.records(), minimal.saved_steps()[-1]
    whole = minimal.go_back_to(5)
    minimal.train(flags, after)
    assert_same_state(minimal.checkpoint(last), whole.checkpoint(last), tolerance)
    assert minimal.records() == [pytest.approx(record, abs=tolerance) for record in records]


def test_a_kill_in_a_save_spoils_nothing_and_each_epoch_has_each_example_once(minimal):
    minimal.edit("data.py", "LONGEST = 6", DIES_IN_A_SAVE)
    minimal.train("--steps 10 --batch-size 25", code=None)
    assert minimal.saved_steps() == [5]
    minimal.train("--steps 10 --batch-size 25", TRACE="trace")
    assert [record["step"] for record in minimal.records()] == [2, 4, 5, 6, 8, 10]
    passes = [json.loads(line) for line in (minimal.folder / "trace").read_text().splitlines()]
    numbers = [number for each in passes for number in each["numbers"]][25:]
    assert sorted(numbers[:50]) == sorted(numbers[50:]) == list(range(50)) and numbers[:50] != numbers[50:]
    draws = [draw for each in passes for draw in each["draws"]]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("fault", ["inf_loss:10", "nan_gradient:10", "nan_gradient:8"])
def test_a_bad_step_stops_it_before_the_save(minimal, fault):
    assert f"not finite by step {fault.split(':')[1]};" in minimal.refusal(FAULT=f"{fault}:0")
    assert minimal.saved_steps() == [5]


def test_a_step_with_no_weight_spoils_nothing(minimal):
    minimal.train("--train-size 4 --batch-size 1 --steps 4 --log-every 4")  # the first example has no target
    assert all(weight.isfinite().all() for weight in minimal.checkpoint(4)["model"].values())


def test_it_starts_no_thread(minimal):
    count = 'accum_log(log, metrics | {"threads": Mean(__import__("threading").active_count())})  #'
    minimal.edit("train_minimal.py", "accum_log(log, metrics)  #", count)
    minimal.train("--steps 2 --log-every 1")
    assert [record["threads"] for record in minimal.records()] == [1, 1]


def test_it_takes_the_whole_contract(minimal):
    minimal.edit("model.py", "\n\ndef build_optimizer(", ODD_MODEL)
    minimal.edit("data.py", "    train_size: int = 50", "    train_size: int")
    minimal.edit("data.py", 'flaw: str = ""', FIELDS)
    minimal.edit("data.py", "Sequences(config.val_size, 1000, config.augment)", "[train[3]] * 7")
    assert "required: --train-size" in minimal.refusal()
    minimal.train("--train-size 9 --width 4 --limits 0,4095 --note 007 --extras --adam=false --steps 12")
    saved, last = minimal.checkpoint(12), minimal.records()[-1]
    assert saved["script"] == "train_minimal.py" and saved["info"] == {"classes": 3} and "format" not in saved
    assert saved["config"]["data"].items() >= {"width": 4, "note": "007"}.items()
    assert saved["config"]["data"]["limits"] == [0, 4095]
    assert saved["config"]["model"].items() >= {"width": 4, "extras": True, "adam": False}.items()
    assert not saved["model"]["norm.running_mean"].any() and (last["train/drops"], last["val/drops"]) == (1, 0)
    assert saved["model"]["passes"] == 12 * 5
    assert torch.equal(saved["ema"]["tied.weight"], saved["ema"]["layers.0.weight"])
    assert last["val/items"] == 7 and not {"train/logits", "train/text", "train/none"} & last.keys()


def test_the_forking_page_learns_with_no_validation_set(minimal):
    for name, source in zip(["data.py", "model.py"], snippets("forking.md", "python"), strict=False):
        (minimal.folder / name).write_text(source.replace("pairs[:100]", "None"))
    minimal.train(base="--steps 400")
    (run,) = minimal.folder.glob("runs/*")
    assert minimal.records(run)[-1]["train/mae"] < 0.2


def test_refusals_lose_nothing(minimal, unbroken):
    minimal.train("--steps 5")
    before = minimal.snapshot()
    assert "was started with another {'weight_decay'}" in minimal.refusal("--steps 5 --weight-decay 0.5")
    assert minimal.snapshot() == before

    shutil.rmtree(minimal.run_dir)
    shutil.copytree(unbroken(WHOLE_SET).run_dir, minimal.run_dir)
    before = minimal.snapshot()
    assert "is train.py's" in minimal.refusal(WHOLE_SET)
    assert minimal.snapshot() == before

    assert "needs train.py" in minimal.refusal("--flaw no_length --out-dir other")


def test_the_ema_follows_a_weight_whose_data_is_replaced(minimal):
    hook = "\n    for p in optimizer.param_groups[1]['params']:\n        p.data = torch.full_like(p, 3)\n"
    minimal.edit("model.py", "def after_step(optimizer, *_):", "def after_step(optimizer, *_):" + hook)
    minimal.train("--steps 2 --ema-decay 0")
    assert minimal.checkpoint(2)["ema"]["layers.0.bias"].eq(3).all()


def test_wandb_gets_the_records_and_an_image(minimal, wandb_server):
    picture = 'from PIL import Image; Image.new("L", (4, 4)).save(path := stem.with_suffix(".png"))'
    minimal.edit("model.py", '(path := stem.with_suffix(".txt")).write_text(json.dumps(facts))', picture)
    minimal.train("--steps 4 --trackers wandb", **wandb_server.env)
    assert [(row["_step"], row["train/loss"]) for row in wandb_server.rows()] == [
        (record["step"], record["train/loss"]) for record in minimal.records()
    ]
    assert wandb_server.rows()[-1]["sample"]["_type"] == "image-file"
