"""Each diff of docs/recipes.md, as it stands: on two processes, and then resumed from the middle."""

import json
import math

import pytest
import torch

from by_hand import assert_weights, loss_of, model_with, zoo_data, zoo_model
from harness import assert_same_run, read_lines, recipes, snippets

RECIPES = recipes()
SCALED_DOWN = {"step >= 1000": "step >= 5", "> 1800": "> 0", "> 3 *": "> 0.5 *", "[math.inf]": "[1.0]", "0.9999": "0.2"}
ELSEWHERE = {"Early stopping", "Loading only some weights", "Testing and predicting with the best weights"}
checks = {}


def check(*titles, flags=""):
    """Recipes that share a check are applied together."""
    return lambda fn: checks.setdefault(titles, (fn, flags))[0]


@check("A penalty", "A torch scheduler")
def penalty_and_scheduler(zoo):
    model = model_with(zoo.checkpoint(2)["model"])
    (loss_of(model, range(12)) + 0.01 * sum(p.abs().sum() for p in model.parameters())).backward()
    third = zoo.records()[2]
    norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
    assert third["grad_norm"] == pytest.approx(norm, 1e-4)
    assert third["lr"] == pytest.approx(0.025 * (1 + math.cos(math.pi * 2 / 8)))


@check("A second optimizer", "Another schedule", "Perplexity in the log")
def muon_on_a_cosine(zoo):
    saved, last = zoo.checkpoint(8), zoo.records()[-1]
    assert len(saved["muon"]["state"]) == len(saved["optimizer"]["state"]) == 2
    factor = 0.5 + 0.5 * math.cos(math.pi * 7 / 8)
    assert (saved["muon"]["param_groups"][0]["lr"], last["lr"]) == pytest.approx((0.02 * factor, 0.05 * factor))
    assert last["val/perplexity"] == pytest.approx(math.exp(last["val/loss"]))


@check("Keeping values of your own", flags="--save-every 1 --lr 0.3")
def skipping_spikes(zoo):
    norms = zoo.checkpoint(8)["recent"]["norms"]
    assert norms == [1.0, *(record["grad_norm"] for record in zoo.records())]
    weights = [zoo.checkpoint(step)["model"]["head.bias"] for step in range(1, 9)]
    moved = [not torch.equal(*weights[i : i + 2]) for i in range(7)]
    assert moved == [norms[step] <= 0.5 * max(norms[:step]) for step in range(2, 9)] and not all(moved)


@check("A frozen reference copy", flags="--init-from first.pt --micro-batch-size 6")
def reference(zoo):
    first = torch.load(zoo.folder / "first.pt")
    model, reference = model_with(first), model_with(first)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    passes = read_lines(zoo.folder / "trace")
    for step in range(8):
        model.zero_grad()
        for numbers in passes[2 * step : 2 * step + 2]:
            (torch.nn.functional.softplus(loss_of(model, numbers) - loss_of(reference, numbers)) / 2).backward()
        optimizer.step()
    assert_weights(zoo.checkpoint(8)["model"], model)


@check("Unfreezing layers at a step", "A second EMA", flags="--save-every 1")
def unfreezing_and_a_second_ema(zoo):
    first, fourth, fifth = (zoo.checkpoint(step) for step in (1, 4, 5))
    name = "backbone.0.weight"
    assert torch.equal(first["model"][name], fourth["model"][name])
    assert not torch.equal(fourth["model"][name], fifth["model"][name])
    torch.testing.assert_close(fifth["slow_ema"][name], 0.2 * fourth["slow_ema"][name] + 0.8 * fifth["model"][name])


@check("The best checkpoint by another metric", "Passing the step to the model")
def other_ways_to_validate(zoo):
    best, saved = zoo.checkpoint("best"), zoo.checkpoint(8)
    assert best["score"] == -max(r.get("val/accuracy", 0) for r in zoo.records())
    assert saved["model"]["step"] == 8


@check("Saving by the clock too", "Each layer's norm and histogram", flags="--save-every 0")
def clock_and_layers(zoo):
    assert zoo.saved_steps() == list(range(1, 9))
    record = zoo.records()[-1]
    norms = [value for key, value in record.items() if key.startswith("grad_norm/")]
    assert len(norms) == 4 and math.hypot(*norms) == pytest.approx(record["grad_norm"])
    weights, counted = zoo.checkpoint(7)["model"]["backbone.0.weight"], record["weights/backbone.0.weight"]
    assert (sum(counted["counts"]), counted["edges"][0]) == (32, weights.min())


@check("A profiler trace")
def traces(zoo):
    for rank in (0, 1):
        events = json.loads(min(zoo.run_dir.glob(f"trace/rank{rank}*.json")).read_text())["traceEvents"]
        assert sum(event.get("name") == "Optimizer.step#SGD.step" for event in events) == 3


@pytest.mark.slow
@pytest.mark.parametrize("titles", checks, ids=[fn.__name__ for fn, _ in checks.values()])
def test_a_recipe_does_what_it_says_and_resumes(zoo, titles):
    for title in titles:
        diff = RECIPES[title]
        for old, new in SCALED_DOWN.items():
            diff = diff.replace(old, new)
        zoo.apply(diff)
    if "Passing the step to the model" in titles:
        zoo.edit("model.py", "self.kind = ", 'self.register_buffer("step", torch.tensor(0)); self.kind = ')
        zoo.edit("model.py", '"items":', '"accuracy": (errors < 0.3).float().mean(), "items":')
    torch.save(zoo_model.Regressor(zoo_model.ModelConfig()).state_dict(), zoo.folder / "first.pt")
    verify, flags = checks[titles]
    assert "warning:" not in zoo.train(flags, 2, TRACE="trace")
    verify(zoo)
    whole = zoo.go_back_to(2)
    zoo.train(flags, 2)
    assert_same_run(zoo, whole, 8)


def test_early_stopping_keeps_its_patience_and_stays_stopped(zoo):
    zoo.apply(RECIPES["Early stopping"])
    flags = "--steps 100 --eval-every 2 --save-every 3 --lr 0"  # so the first validation stays the best
    output = zoo.train(flags, 2)
    assert "the run has stopped itself (no better score since step 2) at step 8" in output
    assert zoo.saved_steps() == [3, 6, 8] and zoo.records()[-1]["step"] == 8

    (zoo.run_dir / "checkpoints/step_00000008.pt").unlink()  # as a kill before that save leaves it
    assert "at step 8" in zoo.train(flags)
    before = zoo.snapshot()
    output = zoo.train(flags)
    assert "no step was taken" in output and "delete run/stopped.json" in output and zoo.snapshot() == before


def test_the_best_weights_predict_each_test_item_once(zoo):
    zoo.apply(RECIPES["Testing and predicting with the best weights"])
    zoo.append("data.py", "def build_test_set(config):\n    return Points(5000, 11, config)")
    predicting = """
import time
save = torch.save
torch.save = lambda *args, **more: time.sleep(0.2) or save(*args, **more)  # so that best.pt is late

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
    zoo.append("model.py", predicting)
    for steps in (4, 8):
        zoo.train(f"--steps {steps} --lr 0.01 --save-every 0", 2)
        assert zoo.checkpoint("best")["step"] == steps
        model, numbers = model_with(zoo.checkpoint("best")["ema"]), range(5000, 5011)
        ids, predictions = zip(*json.loads((zoo.folder / "rows.json").read_text()), strict=True)
        expected = model.predict(torch.stack([zoo_data.point(number)["x"] for number in numbers]))
        assert ids == tuple(numbers) and predictions == pytest.approx(expected.tolist(), abs=1e-5)
        assert zoo.records()[-1]["test/loss"] == pytest.approx(loss_of(model, numbers).item(), abs=1e-5)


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


def test_every_recipe_is_short_and_is_tested():
    assert {title for titles in checks for title in titles} | ELSEWHERE == set(RECIPES)
    for diff in RECIPES.values():
        assert diff.count("@@") < 3 and sum(line[0] in "+-" for line in diff.splitlines()) <= 10
