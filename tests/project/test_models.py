"""Other people's models: odd buffers, tied weights, chatty outputs, collectives and sharded optimizers."""

import pytest
import torch

from by_hand import loss_of, model_with, zoo_model
from harness import assert_same_run, assert_same_state

VAL = range(1000, 1007)


@pytest.mark.parametrize("kind", ["spectral", "old_spectral"])
def test_spectral_norm_validates_sensibly_with_the_ema(zoo, kind):
    zoo.train(f"--kind {kind} --optimizer adam --steps 300 --lr 0.03 --save-every 0 --eval-every 50 --log-every 0")
    live_loss = loss_of(model_with(zoo.checkpoint(300)["model"], kind=kind).eval(), VAL).item()
    ema_loss = loss_of(model_with(zoo.checkpoint(300)["ema"], kind=kind).eval(), VAL).item()
    assert zoo.records()[-1]["val/loss"] == pytest.approx(ema_loss, abs=1e-4)
    assert max(record["val/loss"] for record in zoo.records()) < 3 * live_loss


@pytest.mark.parametrize("kind", ["buffers", "lazy"])
def test_whatever_trains_in_pytorch_validates_saves_and_resumes(zoo, kind):
    zoo.train(f"--kind {kind}")
    whole = zoo.go_back_to(2)
    zoo.train(f"--kind {kind}")
    assert_same_run(zoo, whole, 8)
    if kind == "buffers":
        ema = zoo.checkpoint(8)["ema"]
        assert ema["backbone.2.queue"].tolist() == [1] * 32 and ema["backbone.2.later"].tolist() == [7, 7]


def test_tied_weights_are_averaged_and_stored_once(zoo):
    zoo.train("--kind tied --save-every 1")
    before, after = zoo.checkpoint(7), zoo.checkpoint(8)
    one, other = "backbone.2.weight", "backbone.3.weight"
    for part in ("model", "ema"):
        assert after[part][one].data_ptr() == after[part][other].data_ptr()
    torch.testing.assert_close(after["ema"][one], before["ema"][one].lerp(after["model"][one], 9 / 17))


def test_what_is_not_one_number_is_passed_over(zoo):
    zoo.train("--kind chatty --val-sizes 8")
    assert {key for key in zoo.records()[-1] if key.startswith("val/")} == {"val/loss", "val/items", "val/half"}
    assert "must return one number, its mean loss" in zoo.refusal("--kind per_example --out-dir other")


def test_a_bare_loss_trains_as_a_dict_does(zoo):
    zoo.train("--out-dir dict")
    zoo.edit("model.py", "        return output\n", '        return output["loss"]\n')
    zoo.train("", 2)
    assert_same_state(zoo.checkpoint(8), zoo.checkpoint(8, "dict"), 1e-6)
    assert zoo.records()[-1]["val/loss"] == pytest.approx(zoo.records("dict")[-1]["val/loss"])


@pytest.mark.parametrize("kind", ["complex", "reentrant"])
def test_odd_gradients_are_the_same_on_one_and_three_processes_and_resume_exactly(zoo, kind):
    source = f"""
from torch.utils.checkpoint import checkpoint

class Odd(Regressor):
    def predict(self, x):
        if {kind == "reentrant"}:
            return checkpoint(self.head, self.backbone(x), use_reentrant=True)[:, 0]
        return super().predict((x * self.turn).imag)

def build_model(config, info):
    model = Odd(config)
    if {kind == "complex"}:
        model.turn = nn.Parameter(torch.randn(4, dtype=torch.complex64))
    return model
"""
    zoo.append("model.py", source)
    zoo.train("--out-dir one")
    zoo.train("", 3)
    assert_same_state(zoo.checkpoint(8), zoo.checkpoint(8, "one"), 1e-5)
    whole = zoo.go_back_to(4)
    zoo.train("", 3)
    assert_same_run(zoo, whole, 8)


def test_a_layer_that_its_own_forward_pass_unfreezes_is_averaged_over_the_ranks(zoo):
    source = """
def build_model(config, info):
    model = Regressor(config)
    model.backbone.requires_grad_(False)
    model.register_forward_pre_hook(lambda *_: model.backbone.requires_grad_(True) and None)
    return model
"""
    zoo.append("model.py", source)
    zoo.train("--out-dir one")
    zoo.train("", 2)
    assert_same_state(zoo.checkpoint(8), zoo.checkpoint(8, "one"), 1e-5)


def test_ranks_whose_weights_drift_apart_are_refused(zoo):
    zoo.edit("model.py", "0.01 * torch.randn_like(parameter)", "0.01 * RANK")
    assert "copies of model have drifted apart" in zoo.refusal("--optimizer noisy", 2)


def test_a_hugging_face_model_returns_its_output_as_it_is(zoo):
    pytest.importorskip("transformers")
    source = """
from transformers import GPT2Config, GPT2LMHeadModel

class Wrapped(GPT2LMHeadModel):
    def forward(self, batch):
        tokens = batch["x"].abs().long().clamp(max=3)
        return super().forward(tokens, labels=tokens)

def build_model(config, info):
    return Wrapped(GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
"""
    with (zoo.folder / "model.py").open("a") as file:
        file.write(source)
    zoo.train("", 2, HF_HUB_OFFLINE="1")
    assert zoo.records()[-1]["train/loss"] < zoo.records()[0]["train/loss"]
    ema = zoo.checkpoint(8)["ema"]
    assert ema["lm_head.weight"].data_ptr() == ema["transformer.wte.weight"].data_ptr()


def test_a_collective_in_the_forward_pass_validates_each_item_once(zoo):
    zoo.train("--kind gathers --val-sizes 7,1", 2)
    model, record = model_with(zoo.checkpoint(8)["ema"]), zoo.records()[-1]
    assert (record["val/a/items"], record["val/b/items"]) == (7, 1)
    expected = loss_of(model, VAL).item(), loss_of(model, [2000]).item()
    assert (record["val/a/loss"], record["val/b/loss"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["sharded", "zero"])
def test_optimizer_state_that_differs_between_ranks_is_restored(zoo, optimizer):
    flags = f"--optimizer {optimizer}"
    zoo.train(flags, 2)
    whole = zoo.go_back_to(2)
    zoo.train(flags, 2)
    assert_same_run(zoo, whole, 8)
    if optimizer == "sharded":
        assert "a state for each of 2 ranks; resume on 2" in zoo.refusal(f"{flags} --steps 9")
    else:
        zoo.train("--out-dir plain")
        assert_same_state(zoo.checkpoint(8), zoo.checkpoint(8, "plain"), 1e-5)


def test_init_from_takes_a_plain_state_dict(zoo):
    weights = zoo_model.Regressor(zoo_model.ModelConfig()).state_dict()
    torch.save(weights, zoo.folder / "weights.pt")
    zoo.train("--init-from weights.pt --lr 0 --steps 1")
    for part in ("model", "ema"):
        torch.testing.assert_close(zoo.checkpoint(1)[part], weights)
