"""Valid forks that look like wrong ones, and wrong ones that look valid."""

import json

import pytest
import torch

from by_hand import assert_weights, first_model, loss_of, model_with, zoo_data
from harness import assert_same_run, assert_same_state, with_model, without_timings


def with_optimizer(zoo, *lines):
    zoo.append(
        "model.py", "def build_optimizer(model, config, lr, weight_decay):" + "".join(f"\n    {x}" for x in lines)
    )


def assert_resumes(zoo, flags="", processes=0):
    zoo.train(flags, processes)
    whole = zoo.go_back_to(4)
    zoo.train(flags, processes)
    assert_same_run(zoo, whole, 8)


# Validation and samples leave the model as it was

CACHE = """
from types import SimpleNamespace

class Cached(nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        self.cache = NEW

    def train(self, mode=True):
        if mode and CLEARS:
            self.cache = NEW
        return super().train(mode)

    def forward(self, x):
        tables = TABLES
        bias = self.bias * 3 if self.training else tables.setdefault("bias", self.bias * 3)
        return super().forward(x) + bias
"""
SCRIPTED = """
class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()).requires_grad_(False)).eval()

    def forward(self, x):
        return self.net(x)
"""
MERGES_IN_EVAL_MODE = """
from types import SimpleNamespace

class Merging(nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        self.adapter = SimpleNamespace(is_merged=False)

    def train(self, mode=True):
        if mode == self.adapter.is_merged:
            self.bias.data += -0.3 if mode else 0.3
            self.adapter.is_merged = not mode
        return super().train(mode)
"""
MERGING = """
import peft

def save_sample(model, batch, stem):
    model.backbone.merge_and_unload()
"""
ADAPTER = 'model.backbone = peft.get_peft_model(model.backbone, peft.LoraConfig(r=2, target_modules=["0"]))'


def cache(new, tables, clears):
    return CACHE.replace("NEW", new).replace("TABLES", tables).replace("CLEARS", str(clears)), "model.head = Cached()"


LOOKS = {
    "a dict that train() replaces": cache("{}", "self.cache", True),
    "a dict within a list": cache("[{}]", "self.cache[0]", False),
    "an object that train() replaces": cache("SimpleNamespace()", "vars(self.cache)", True),
    "a scripted teacher": (SCRIPTED, "model.backbone.append(Teacher())"),
    "a layer that merges in eval mode": (MERGES_IN_EVAL_MODE, "model.head = Merging()"),
    "a merged adapter": (MERGING, ADAPTER),
}


@pytest.mark.parametrize("name", LOOKS)
def test_earlier_validations_change_neither_the_weights_nor_the_last_score(zoo, name):
    source, line = LOOKS[name]
    if "peft" in source:
        pytest.importorskip("peft")
    zoo.append("model.py", source)
    with_model(zoo, line)
    zoo.train("--eval-every 2")
    zoo.train("--eval-every 0 --out-dir unwatched")
    assert_same_state(zoo.checkpoint(8), zoo.checkpoint(8, "unwatched"))
    assert zoo.records()[-1]["val/loss"] == zoo.records("unwatched")[-1]["val/loss"]


# The parts of the state


def test_a_model_may_keep_its_optimizer_and_have_any_attributes(zoo):
    with_model(zoo, "model.averages, model.param_groups = [], []")
    with_optimizer(zoo, "model.optimizer = torch.optim.SGD(model.parameters(), lr)", "return model.optimizer")
    assert_resumes(zoo, "--warmup-steps 10")
    assert [record["lr"] for record in zoo.records()] == pytest.approx([0.005 * step for step in range(1, 9)])


def test_an_optimizer_with_no_rate_trains_as_in_a_plain_loop(zoo):
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    model = first_model(zoo)
    with_optimizer(zoo, "from transformers.optimization import Adafactor", "return Adafactor(model.parameters())")
    zoo.train()
    optimizer = adafactor(model.parameters())
    for _ in range(8):
        model.zero_grad()
        loss_of(model, range(12)).backward()
        optimizer.step()
    assert_weights(zoo.checkpoint(8)["model"], model)


@pytest.mark.parametrize(("line", "passes"), [("model.backbone[-1].eval()", 0), ("model.eval()", 32)])
def test_a_norm_without_parameters_sleeps_only_if_it_was_singled_out(zoo, line, passes):
    with_model(zoo, "model.backbone.append(nn.BatchNorm1d(8, affine=False))", line)
    zoo.train()
    assert zoo.checkpoint(8)["model"]["backbone.2.num_batches_tracked"] == passes


@pytest.mark.parametrize("processes", [0, 3])
def test_one_examples_value_is_not_logged_as_the_sets(zoo, processes):
    entries = '"errors": errors, "squeezed": errors.squeeze(), "one": torch.ones(1), "items":'
    zoo.edit("model.py", '"items":', entries)
    zoo.train("--batch-size 10", processes)  # the last micro-batch of a step, and of validation, has one example
    keys = {key for key in zoo.records()[-1] if "train/" in key or "val/" in key}
    assert keys == {f"{split}/{name}" for split in ("train", "val") for name in ("loss", "one", "items")}


def test_the_sample_of_a_model_that_was_built_in_16_bits_may_call_it(zoo):
    zoo.edit("model.py", "self.backbone(x)", "self.backbone(x.bfloat16())")
    with_model(zoo, "model.bfloat16()")
    zoo.append(
        "model.py", "def save_sample(model, batch, stem):\n    print('sampled', model(batch)['loss'].isfinite())"
    )
    assert zoo.train("--amp bf16").count("sampled tensor(True)") == 2


def test_a_16_bit_weight_that_is_unfrozen_stops_the_run_with_a_save(zoo):
    with_model(zoo, "model.backbone.requires_grad_(False).bfloat16()")
    zoo.edit("train.py", "        lr = opt", "        model.backbone.requires_grad_(step >= 3)\n        lr = opt")
    assert "a 16-bit weight was unfrozen" in zoo.refusal("--amp bf16 --save-every 0")
    assert zoo.saved_steps() == [3]


def test_rates_from_numpy_and_a_nan_that_was_there_at_the_start_are_saved(zoo):
    with_model(zoo, 'model.register_buffer("unset", torch.tensor([1, torch.nan]))')
    groups = '[{"params": part.parameters(), "lr": rate} for part, rate in zip(model.children(), rates)]'
    with_optimizer(zoo, "import numpy", "rates = lr * numpy.geomspace(0.1, 1, 2)", f"return torch.optim.Adam({groups})")
    zoo.train()
    whole = zoo.go_back_to(4)
    zoo.train()
    torch.testing.assert_close(*(run.checkpoint(8)["ema"] for run in (zoo, whole)), rtol=0, atol=0, equal_nan=True)


def test_what_no_checkpoint_could_hold_is_refused_before_the_first_step(zoo):
    with_optimizer(zoo, 'return torch.optim.SGD([{"params": model.parameters(), "kind": ModelConfig()}], lr)')
    assert "cannot hold model.ModelConfig" in zoo.refusal(TRACE="trace")
    assert not (zoo.folder / "trace").exists()


# A missing "weight"

TAGGER = """
def forward(self, batch):
    self.passes = getattr(self, "passes", 0) + self.training
    logits, labels, options = self.backbone(batch["x"]), batch["number"] % 8, {}
    LINE
    loss = nn.functional.cross_entropy(logits, labels, **options).mean()
    return 2 * loss + self.head(logits).square().mean()

Regressor.forward = forward
"""
IGNORING = "labels = labels.masked_fill(labels < 2, -100)"
WEIGHING = "options = dict(weight=torch.arange(1.0, 9), label_smoothing=0.1)"


@pytest.mark.parametrize("line", [IGNORING, WEIGHING])
@pytest.mark.parametrize(("processes", "flags"), [(0, ""), (2, "--micro-batch-size 6 --find-unused-parameters")])
def test_a_mean_whose_divisor_depends_on_the_cut_is_refused_at_once(zoo, line, processes, flags):
    zoo.append("model.py", TAGGER.replace("LINE", line))
    assert 'add "weight": (labels != -100).sum()' in zoo.refusal(f"--train-size 11 {flags}", processes)
    assert not zoo.records() and not zoo.saved_steps()


def test_a_divisor_that_first_differs_later_stops_the_run_with_a_save(zoo):
    zoo.append("model.py", TAGGER.replace("LINE", "labels[0] = -100 if self.passes == 18 else 0"))
    assert 'add "weight"' in zoo.refusal("--save-every 0 --log-every 3")
    assert zoo.saved_steps() == [6]


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (IGNORING, "--micro-batch-size 12"),  # the batch is not cut
        ("options = dict(weight=torch.full((8,), 0.3))", "--micro-batch-size 5"),
        ("labels[: (self.passes - 1) // 4 % 3] = -100", ""),  # it differs only between steps
    ],
)
def test_a_mean_that_the_cut_does_not_change_is_not_refused(zoo, line, flags):
    zoo.append("model.py", TAGGER.replace("LINE", line))
    assert "at step 8, the run is finished" in zoo.train(f"--log-every 4 {flags}")


def test_the_check_makes_no_pass_under_activation_checkpointing(zoo):
    source = """
from torch.utils.checkpoint import checkpoint

def forward(self, batch):
    loss_of = lambda x: nn.functional.cross_entropy(self.backbone(x), batch["number"] % 8)
    return checkpoint(loss_of, batch["x"], use_reentrant=False)

Regressor.forward = forward
"""
    zoo.append("model.py", source)
    zoo.train("--kind norm --steps 1")
    assert zoo.checkpoint(1)["model"]["backbone.2.num_batches_tracked"] == 2 * 4


def test_a_value_of_minus_100_in_the_batch_means_nothing(zoo):
    zoo.edit("data.py", '{"number": number,', '{"number": number, "labels": -100 * (number % 2),')
    assert "at step 8, the run is finished" in zoo.train()


# The checks on data

KEPT = """
class Kept(dict):
    def __len__(self):
        return 40

    def __missing__(self, index):
        return self.setdefault(index, point(index) | {"x": torch.randn(4)})

def build_datasets(config):
    return Kept(), Kept(), {}
"""


@pytest.mark.parametrize("processes", [0, 2])
def test_a_dataset_that_keeps_its_draws_gets_those_of_a_run_with_no_checks(zoo, processes):
    zoo.append("data.py", KEPT)
    zoo.train("--steps 3", processes)
    zoo.edit("plumbing/data/fingerprints.py", "source.probe(READINGS)", "[]")
    zoo.train("--steps 3 --out-dir unchecked", processes)
    assert without_timings(zoo.records()) == without_timings(zoo.records("unchecked"))


PATHS = """
def build_datasets(config):
    rank = int(os.environ.get("RANK", 0))
    names = [f"{os.environ['ROOT']}/{rank}/{number}" for number in range(24)]
    train = names[rank::2] if "SPLIT" in os.environ else names[:12]
    val = names[-int(os.environ.get("LAST", 1)) :: -2][:5]
    return Stream(train) if config.fetch else train, val, {}

def build_collate(config, info):
    return list

class Stream(torch.utils.data.IterableDataset):
    def __init__(self, names):
        self.names = names

    def __iter__(self):
        return iter(self.names)
"""
LOADS_BY_PATH = """
def forward(self, paths, forward=Regressor.forward):
    from data import point
    return forward(self, torch.utils.data.default_collate([point(int(path.split("/")[-1])) for path in paths]))

Regressor.forward = forward
save_sample = lambda *_: None
"""


@pytest.mark.parametrize("flags", ["", "--fetch stream"])
def test_data_may_move_and_ranks_may_have_their_own_folders_but_not_their_own_files(zoo, flags):
    zoo.append("data.py", PATHS)
    zoo.append("model.py", LOADS_BY_PATH)
    zoo.train(f"{flags} --steps 4", 2, ROOT="/scratch/job1")
    assert "not as it was" not in zoo.train(flags, ROOT="/scratch/job22")
    assert not list(zoo.run_dir.glob("checkpoints/*.abandoned"))
    assert "the examples of validation set 1" in zoo.refusal(f"{flags} --steps 9", ROOT="/scratch/job1", LAST="2")
    assert "split" in zoo.refusal(f"{flags} --out-dir split", 2, ROOT="/scratch/job1", SPLIT="").split("error:")[1]


def test_text_that_ends_alike_after_a_slash_still_counts(zoo):
    zoo.append("data.py", PATHS.replace("{os.environ['ROOT']}/{rank}/{number}", "<s>{number}</s>"))
    zoo.append("model.py", LOADS_BY_PATH.replace('path.split("/")[-1]', "path[3:-4]"))
    zoo.train("--steps 4")
    assert "the examples of validation set 1" in zoo.refusal(LAST="2")


def test_a_large_validation_set_is_known_again_at_another_micro_batch_size(zoo):
    flags = "--val-sizes 3000 --generator global --batch-size 600"
    zoo.train(f"{flags} --steps 1 --micro-batch-size 600")
    assert "the run is finished" in zoo.train(f"{flags} --steps 2 --micro-batch-size 100 --workers 1")


# What the model and the collate function return


def test_a_histogram_that_the_model_returns_is_logged(zoo):
    zoo.edit("model.py", '"items":', '"numbers": __import__("log_utils").histogram(batch["number"], 2), "items":')
    zoo.train("--val-sizes 3", 2)
    record = zoo.records()[-1]
    assert record["val/numbers"] == {
        "type": "histogram",
        "edges": [1000, 1001, 1002],
        "counts": [1, 2],
        "not_finite": 0,
    }
    assert sum(record["train/numbers"]["counts"]) == 3


OWN_COLLATES = """
def build_collate(config, info):
    plain = torch.utils.data.default_collate
    changes = {"y": torch.tensor(0.0), "number": torch.tensor(-1)}
    return {"train": lambda items: plain(items) | changes, "val": plain}
"""


def test_validation_and_samples_can_have_their_own_collate_function(zoo):
    zoo.append("data.py", OWN_COLLATES)
    zoo.train("--save-every 1")
    record, before = zoo.records()[-1], model_with(zoo.checkpoint(7)["model"])
    inputs = torch.stack([zoo_data.point(number)["x"] for number in range(12)])
    assert record["train/loss"] == pytest.approx(before.predict(inputs).square().mean().item(), abs=1e-5)
    assert record["val/loss"] == pytest.approx(loss_of(model_with(zoo.checkpoint(8)["ema"]), range(1000, 1007)).item())
    zoo.train("--val-sizes 0 --out-dir none")
    assert json.loads((zoo.folder / "none" / record["sample"]).read_text()) == list(range(8))
    zoo.edit("data.py", '"val": plain', '"test": plain')
    assert 'one for "train" and "val"' in zoo.refusal()
