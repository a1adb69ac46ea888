"""Each recipe of docs/recipes.md, as it stands but for smaller numbers."""

import copy
import inspect
import itertools
import json

import pytest
import torch
from torch.utils.data import default_collate

from by_hand import assert_weights, loss_of, model_with, zoo_data, zoo_model
from harness import TESTS, ZOO, Fork, assert_same_run, assert_same_state, read_lines, recipes, snippets
from plumbing.seeds import FORWARD, seed_all

RECIPES = recipes()
SCALED_DOWN = {"step >= 1000": "step >= 5", "step // 1000": "step // 3", "> 1800": "> 0", "> 3 *": "> 0.5 *"}
SCALED_DOWN["[math.inf]"] = "[1.0]"
VAL = default_collate([zoo_data.point(number) for number in range(1000, 1007)])
on_one_and_two = pytest.mark.parametrize("processes", [0, 2])


def apply(zoo, *titles):
    for title in titles:
        diff = RECIPES[title]
        for old, new in SCALED_DOWN.items():
            diff = diff.replace(old, new)
        zoo.apply(diff)


def train_and_resume(zoo, flags="", processes=2):
    """Leaves a run that was resumed at step 2, and has ended as the unbroken one did."""
    assert "warning" not in zoo.train(flags, processes).lower()
    whole = zoo.go_back_to(2)
    zoo.train(flags, processes)
    assert_same_run(zoo, whole, 8)


def use_model(zoo, cls):
    zoo.append("model.py", inspect.getsource(cls).replace("zoo_model.", ""))
    zoo.append("model.py", f"def build_model(config, info):\n    return {cls.__name__}(config)")


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    """A run at a rate of 0, for the first weights and the order of the examples."""
    zoo = Fork(tmp_path_factory.mktemp("unedited"), TESTS / "zoo", ZOO)
    zoo.train("--lr 0 --train-size 20", TRACE="trace")
    return zoo


class PlainLoop:
    """The parts of a loop on one process, which reads the examples of `--train-size 20` in train.py's order."""

    def __init__(self, unedited, cls=zoo_model.Regressor, kind="plain"):
        self.model = cls(zoo_model.ModelConfig(kind))
        self.model.load_state_dict(unedited.checkpoint(8)["model"], strict=False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.order = itertools.chain(*read_lines(unedited.folder / "trace"))
        self.losses = []

    def assert_logged(self, zoo):
        assert [record["train/loss"] for record in zoo.records()] == pytest.approx(self.losses, abs=1e-5)

    def take(self, count):
        return default_collate([zoo_data.point(next(self.order)) for _ in range(count)])

    def step(self, loss):
        self.losses.append(loss.item())
        self.model.zero_grad()
        loss.backward()
        self.optimizer.step()

    def accumulate(self, model, batches, processes):
        """The mean loss of equal micro-batches. As under DDP, only rank 0's change the running statistics."""
        losses = []
        for number, batch in enumerate(batches):
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            losses.append(torch.func.functional_call(model, buffers if processes and number % 2 else {}, batch)["loss"])
        return sum(losses) / len(losses)


class WarmUpAndFall:
    """Like timm's schedulers: it is no LRScheduler, sets a tiny rate when it is built, and is told the step."""

    def __init__(self, optimizer, steps):
        self.optimizer = optimizer
        self.peak, self.steps = optimizer.param_groups[0]["lr"], steps
        self.step_update(0)

    def step_update(self, step):
        self.optimizer.param_groups[0]["lr"] = 1e-7 + self.peak * min(step / 2, 1.25 - step / self.steps)

    def state_dict(self):
        return {"peak": self.peak, "steps": self.steps}

    def load_state_dict(self, state):
        vars(self).update(state)


@on_one_and_two
@pytest.mark.parametrize("maker", ["torch", "timm"])
def test_a_scheduler_sets_the_rate_and_its_saved_state_wins(zoo, unedited, maker, processes):
    apply(zoo, "A scheduler")
    if maker == "timm":
        zoo.edit("train.py", "def lr_factor(", f"{inspect.getsource(WarmUpAndFall)}def lr_factor(")
        zoo.edit("train.py", "torch.optim.lr_scheduler.CosineAnnealingLR", "WarmUpAndFall")
        zoo.edit("train.py", "scheduler.step()", "scheduler.step_update(step)")
        assert "its scheduler in `state`" in zoo.refusal("--out-dir undeclared")
        zoo.edit("train.py", "    schedule = ", "    models.Scheduler.register(type(scheduler))\n    schedule = ")
    flags = "--train-size 20 --warmup-steps 5"
    zoo.train(flags, processes)
    whole = zoo.go_back_to(2)
    zoo.train(flags, processes)

    plain, rates = PlainLoop(unedited), []
    scheduler = (WarmUpAndFall if maker == "timm" else torch.optim.lr_scheduler.CosineAnnealingLR)(plain.optimizer, 8)
    for step in range(1, 9):
        rates.append(plain.optimizer.param_groups[0]["lr"])
        plain.step(plain.model(plain.take(12))["loss"])
        scheduler.step_update(step) if maker == "timm" else scheduler.step()
    assert [record["lr"] for record in whole.records()] == [record["lr"] for record in zoo.records()[:8]] == rates
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    assert_same_state(zoo.checkpoint(8), whole.checkpoint(8))
    plain.assert_logged(zoo)
    assert "would win over another --lr" in zoo.refusal(f"{flags} --lr 0.5")
    assert "would win over another --steps" in zoo.refusal(f"{flags} --steps 14")


def test_a_scheduler_that_does_not_rest_on_the_steps_can_be_extended(zoo):
    apply(zoo, "A scheduler")
    zoo.edit(
        "train.py", "CosineAnnealingLR(optimizer, cfg.steps)", "ExponentialLR(optimizer, cfg.decay_fraction or 0.5)"
    )
    zoo.train("--steps 4")
    zoo.train()
    assert [record["lr"] for record in zoo.records()] == pytest.approx([0.05 / 2**done for done in range(8)])
    assert "would win over another --decay-fraction" in zoo.refusal("--decay-fraction 0.9")


def test_a_scheduler_does_not_drop_an_lr_scale(zoo):
    apply(zoo, "A scheduler")
    groups = '[{"params": model.parameters(), "lr_scale": 0.1, "lr": lr * float(os.environ["SCALE"])}]'
    zoo.append(
        "model.py", f"def build_optimizer(model, config, lr, weight_decay):\n    return torch.optim.SGD({groups}, lr)"
    )
    assert "ignore lr_scale" in zoo.refusal(SCALE="1")
    zoo.train(SCALE="0.1")
    assert zoo.records()[0]["lr"] == pytest.approx(0.005)


def test_a_cosine(zoo, unedited):
    apply(zoo, "A cosine")
    train_and_resume(zoo, "--train-size 20", 0)
    plain = PlainLoop(unedited)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(plain.optimizer, 8)
    for _ in range(8):
        plain.step(plain.model(plain.take(12))["loss"])
        scheduler.step()
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    plain.assert_logged(zoo)


class Classifier(zoo_model.Regressor):
    def forward(self, batch):
        logits = torch.nn.functional.dropout(self.backbone(batch["x"]), 0.3, self.training)
        logits = logits + self.head(logits)
        return {"loss": torch.nn.functional.cross_entropy(logits, batch["number"] % 8), "logits": logits}


def r_drop(model, batch):
    one, other = model(batch), model(batch)
    p, q = (torch.distributions.Categorical(logits=each["logits"]) for each in (one, other))
    divergence = (torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)).mean() / 2
    assert (divergence > 0) == model.training
    return (one["loss"] + other["loss"]) / 2 + divergence


def with_a_penalty(model, batch):
    x = batch["x"].clone().requires_grad_()
    output = model(batch | {"x": x})
    (slope,) = torch.autograd.grad(output["logits"], x, torch.ones_like(output["logits"]), create_graph=True)
    return output["loss"] + 0.1 * (slope.norm(dim=1) ** 2).mean()


@on_one_and_two
@pytest.mark.parametrize(("title", "objective"), [("R-Drop", r_drop), ("A gradient penalty", with_a_penalty)])
def test_a_loss_of_the_whole_output(zoo, unedited, title, objective, processes):
    """BatchNorm's buffers would break two passes under plain DDP, and the ranks get 2 micro-batches against 1."""
    apply(zoo, title)
    use_model(zoo, Classifier)
    train_and_resume(zoo, "--train-size 20 --kind norm --micro-batch-size 4 --lr 0.01", processes)
    plain = PlainLoop(unedited, Classifier, "norm")
    plain.optimizer.param_groups[0]["lr"] = 0.01
    for first in range(0, 24, 3):
        losses = []
        for number in range(first, first + 3):
            seed_all(0, number, FORWARD, "cpu")
            losses.append(objective(plain.model, plain.take(4)))
        plain.step(sum(losses) / 3)
    saved = zoo.checkpoint(8)
    for name, parameter in plain.model.named_parameters():
        torch.testing.assert_close(saved["model"][name], parameter, rtol=0, atol=1e-5)
    plain.assert_logged(zoo)
    plain.model.load_state_dict(saved["ema"])
    assert zoo.records()[-1]["val/loss"] == pytest.approx(objective(plain.model.eval(), VAL).item(), abs=1e-5)


@on_one_and_two
def test_a_batch_size_that_grows(zoo, unedited, processes):
    apply(zoo, "A batch size that grows")
    train_and_resume(zoo, f"--train-size 20 --batch-size 4 --kind draws --workers {int(not processes)}", processes)
    plain, sizes = PlainLoop(unedited), [4, 4, 8, 8, 8, 12, 12, 12]
    for size in sizes:
        plain.step(plain.model(plain.take(size))["loss"])
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    assert [record["train/items"] for record in zoo.records()] == sizes
    assert zoo.records()[-1]["epoch"] == sum(sizes) / 20
    plain.assert_logged(zoo)
    assert "give --steps" in zoo.refusal("--out-dir epochs --epochs 12", base="")


@on_one_and_two
def test_sam_with_batch_norm(zoo, unedited, processes):
    apply(zoo, "SAM")
    train_and_resume(zoo, "--train-size 20 --kind norm --lr 0.01", processes)
    plain, losses = PlainLoop(unedited, kind="norm"), []
    plain.optimizer.param_groups[0]["lr"] = 0.01
    for _ in range(8):
        batches = [plain.take(3) for _ in range(4)]
        loss = plain.accumulate(plain.model, batches, processes)
        losses.append(loss.item())
        uphill = torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, [*plain.model.parameters()]))
        here = torch.nn.utils.parameters_to_vector(plain.model.parameters()).detach()
        nearby = copy.deepcopy(plain.model)
        torch.nn.utils.vector_to_parameters(here + 0.05 * uphill / uphill.norm(), nearby.parameters())
        gradients = torch.autograd.grad(plain.accumulate(nearby, batches, processes), [*nearby.parameters()])
        for parameter, gradient in zip(plain.model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        plain.optimizer.step()
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    assert [record["train/loss"] for record in zoo.records()] == pytest.approx(losses, abs=1e-5)


class Student(zoo_model.Regressor):
    def forward(self, batch):
        guess = self.predict(batch["x"])
        loss = (guess - batch["y"]).square().mean()
        return {"loss": loss + (guess - batch["target"]).square().mean() if self.training else loss}


@on_one_and_two
def test_a_teacher_that_is_the_ema_with_batch_norm(zoo, unedited, processes):
    apply(zoo, "A teacher that is the EMA")
    use_model(zoo, Student)
    train_and_resume(zoo, "--train-size 20 --kind norm --lr 0.01 --ema-decay 0.4", processes)
    plain = PlainLoop(unedited, Student, "norm")
    plain.optimizer.param_groups[0]["lr"] = 0.01
    teacher = copy.deepcopy(plain.model).requires_grad_(False).eval()
    for step in range(1, 9):
        batches = [plain.take(3) for _ in range(4)]
        batches = [batch | {"target": teacher.predict(batch["x"])} for batch in batches]
        plain.step(plain.accumulate(plain.model, batches, processes))
        decay = min(0.4, step / (step + 9))
        for mean, now in zip(teacher.state_dict().values(), plain.model.state_dict().values(), strict=True):
            mean.copy_(decay * mean + (1 - decay) * now if now.is_floating_point() else now)
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    assert_weights(zoo.checkpoint(8)["ema"], teacher)
    plain.assert_logged(zoo)


class TwoViews(zoo_model.Regressor):
    def forward(self, batch):
        keys = self.backbone(batch["x"].flip(1))
        return {"queries": self.backbone(batch["x"]) + self.head(keys), "keys": keys}


@on_one_and_two
def test_negatives_from_all_ranks(zoo, unedited, processes):
    apply(zoo, "Negatives from all ranks")
    use_model(zoo, TwoViews)
    assert "one equal micro-batch" in zoo.refusal("--out-dir uneven --micro-batch-size 7", processes)
    train_and_resume(zoo, f"--train-size 20 --micro-batch-size {6 if processes else 12}", processes)
    plain, losses = PlainLoop(unedited, TwoViews), []
    for _ in range(8):
        output = plain.model(plain.take(12))
        loss = torch.nn.functional.cross_entropy(output["queries"] @ output["keys"].T, torch.arange(12))
        losses.append(loss.item())
        plain.step(loss)
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    assert [record["train/loss"] for record in zoo.records()] == pytest.approx(losses, abs=1e-5)


def test_a_frozen_reference_copy(zoo, unedited):
    apply(zoo, "A frozen reference copy")
    train_and_resume(zoo, "--train-size 20 --micro-batch-size 6")
    plain = PlainLoop(unedited)
    reference = copy.deepcopy(plain.model)
    for _ in range(8):
        gains = [plain.model(batch)["loss"] - reference(batch)["loss"] for batch in (plain.take(6), plain.take(6))]
        plain.step(torch.nn.functional.softplus(torch.stack(gains)).mean())
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    plain.assert_logged(zoo)
    average, parts = model_with(zoo.checkpoint(8)["ema"]), [range(1000, 1006), [1006]]
    first, last = (torch.nn.functional.softplus(loss_of(average, part) - loss_of(reference, part)) for part in parts)
    assert zoo.records()[-1]["val/loss"] == pytest.approx((6 * first + last).item() / 7, abs=1e-5)


def test_a_second_optimizer_is_scheduled_and_the_clock_saves(zoo):
    apply(zoo, "A second optimizer", "Saving by the clock too")
    train_and_resume(zoo, "--save-every 0 --decay-fraction 0.5")
    assert zoo.saved_steps() == list(range(1, 9))
    saved = zoo.checkpoint(8)
    assert len(saved["muon"]["state"]) == len(saved["optimizer"]["state"]) == 2
    assert (saved["muon"]["param_groups"][0]["lr"], zoo.records()[-1]["lr"]) == pytest.approx((0.02 / 4, 0.05 / 4))
    for step, record in enumerate(zoo.records()[1:], start=1):
        before = model_with(zoo.checkpoint(step)["model"])
        assert record["train/loss"] == pytest.approx(loss_of(before, range(12)).item(), abs=1e-5)


class FrozenAtFirst(zoo_model.Regressor):
    def __init__(self, config):
        super().__init__(config)
        self.backbone.requires_grad_(False).eval()


def test_unfreezing_layers_at_a_step(zoo, unedited):
    apply(zoo, "Unfreezing layers at a step")
    use_model(zoo, FrozenAtFirst)
    train_and_resume(zoo, "--train-size 20 --kind norm --lr 0.01")
    plain = PlainLoop(unedited, FrozenAtFirst, "norm")
    plain.optimizer.param_groups[0]["lr"] = 0.01
    for step in range(1, 9):
        if step == 5:
            plain.model.requires_grad_(True).train()
        plain.step(plain.accumulate(plain.model, [plain.take(3) for _ in range(4)], processes=2))
    assert_weights(zoo.checkpoint(8)["model"], plain.model)
    plain.assert_logged(zoo)


def test_loading_only_some_weights(zoo):
    apply(zoo, "Loading only some weights")
    backbone = zoo_model.Regressor(zoo_model.ModelConfig()).backbone
    torch.save(backbone.state_dict(), zoo.folder / "backbone.pt")
    assert "not loaded: ['head.weight', 'head.bias']" in zoo.train("--init-from backbone.pt --lr 0 --steps 1")
    assert torch.equal(zoo.checkpoint(1)["model"]["backbone.0.weight"], backbone[0].weight)


def test_values_of_your_own_skip_spikes(zoo):
    apply(zoo, "Keeping values of your own")
    train_and_resume(zoo, "--save-every 1 --lr 0.3")
    norms = zoo.checkpoint(8)["recent"]["norms"]
    assert norms == [1.0, *(record["grad_norm"] for record in zoo.records())]
    weights = [zoo.checkpoint(step)["model"]["head.bias"] for step in range(1, 9)]
    moved = [not torch.equal(*pair) for pair in itertools.pairwise(weights)]
    assert moved == [norms[step] <= 0.5 * max(norms[:step]) for step in range(2, 9)]
    assert not all(moved)


def test_early_stopping_keeps_its_patience_and_stays_stopped(zoo):
    apply(zoo, "Early stopping")
    flags = "--steps 100 --eval-every 2 --save-every 3 --lr 0"  # so the first validation stays the best
    stopped = "at step 8, the run has stopped itself (no better score since step 2)"
    assert stopped in zoo.train(flags, 2)
    assert zoo.saved_steps() == [3, 6, 8] and zoo.records()[-1]["step"] == 8

    for name in ("checkpoints/step_00000008.pt", "stopped.json"):  # as a kill before that save leaves it
        (zoo.run_dir / name).unlink()
    assert stopped in zoo.train(flags)
    records = zoo.records()
    assert stopped in zoo.train(flags)
    assert zoo.saved_steps() == [3, 6, 8] and zoo.records() == records


def test_the_best_weights_predict_each_test_item_once(zoo):
    predicting = """
def write_rows(ids, predictions):
    with open("rows.json", "w") as file:
        json.dump(sorted(zip(ids.tolist(), predictions.tolist())), file)
    return len(ids)

class Predicting(Regressor):
    def forward(self, batch):
        rows = {} if self.training else {"rows": Collect(write_rows, batch["number"], self.predict(batch["x"]))}
        return super().forward(batch) | rows

def build_model(config, info):
    return Predicting(config)
"""
    splits = """
@dataclass
class DataConfig(DataConfig):
    split: str = "val"

def build_datasets(config):
    return Points(0, 12, config), Points(5000, 11, config) if config.split == "test" else Points(1000, 7, config), {}
"""
    zoo.append("model.py", predicting)
    zoo.append("data.py", splits)
    zoo.train("--lr 0.3 --eval-every 1")
    best = zoo.checkpoint("best")
    assert best["step"] < 8
    (command,) = snippets("recipes.md", "sh")
    zoo.train(command.removeprefix("python train.py"), 2, base="")
    model, numbers = model_with(best["ema"]), range(5000, 5011)
    ids, predictions = zip(*json.loads((zoo.folder / "rows.json").read_text()), strict=True)
    expected = model.predict(torch.stack([zoo_data.point(number)["x"] for number in numbers]))
    assert ids == tuple(numbers) and predictions == pytest.approx(expected.tolist(), abs=1e-5)
    assert zoo.records("run/eval")[-1]["val/loss"] == pytest.approx(loss_of(model, numbers).item(), abs=1e-5)


def test_a_curriculum_and_class_weights_reach_the_workers_and_resume(zoo):
    curriculum, balanced, _ = snippets("recipes.md", "python")
    data = """
def build_datasets(config):
    labels = (torch.arange(100) < 10).long()
    rows = [[number] * 600 for number in range(100)]
    return (Balanced(rows, labels) if config.fetch else Curriculum(rows)), [], {}

def build_collate(config, info):
    return lambda rows: torch.utils.data.default_collate([point(row[0] if config.fetch else len(row)) for row in rows])
"""
    zoo.append("data.py", curriculum + balanced + data)
    for steps in (2, 5):
        zoo.train(f"--workers 2 --micro-batch-size 12 --out-dir growing --steps {steps}", TRACE="lengths")
    assert read_lines(zoo.folder / "lengths") == [[32 + step] * 12 for step in range(1, 6)]

    flags = "--fetch balanced --workers 1 --batch-size 100 --micro-batch-size 100"
    zoo.train(flags, TRACE="drawn")
    drawn = [number for line in read_lines(zoo.folder / "drawn") for number in line]
    assert sum(number < 10 for number in drawn) / 800 == pytest.approx(0.5, abs=0.06)
    whole = zoo.go_back_to(2)
    zoo.train(flags)
    assert_same_run(zoo, whole, 8)


def test_the_sweep_reads_each_trial(zoo):
    output = zoo.python(snippets("recipes.md", "python")[-1])
    assert f"0.01 scores {zoo.records('runs/sweep/0.01')[-1]['val/loss']}" in output
    assert "0.001 scores" in output and "10000000000.0 error: the loss or gradient is not finite" in output


def test_every_diff_is_short_and_is_tested():
    for title, diff in RECIPES.items():
        assert f'"{title}"' in (TESTS / "test_recipes.py").read_text()
        assert sum(line[0] in "+-" for line in diff.splitlines()) <= 10
