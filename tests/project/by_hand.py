"""The zoo's model and data in plain PyTorch, for answers that owe nothing to the loop."""

import torch

from harness import TESTS, import_file

zoo_model, zoo_data = import_file(TESTS / "zoo/model.py"), import_file(TESTS / "zoo/data.py")


def model_with(weights, **config):
    model = zoo_model.Regressor(zoo_model.ModelConfig(**config))
    model.load_state_dict(weights)
    return model


def loss_of(model, numbers):
    batch = torch.utils.data.default_collate([zoo_data.point(number) for number in numbers])
    return (model.predict(batch["x"]) - batch["y"]).square().mean()


def first_model(zoo):
    """The weights that the zoo's runs start from, as a run at a rate of 0 saves them."""
    zoo.train("--out-dir first --steps 1 --lr 0")
    return model_with(zoo.checkpoint(1, "first")["model"])


def assert_weights(saved, model, tolerance=1e-5):
    torch.testing.assert_close(dict(saved), dict(model.state_dict()), rtol=0, atol=tolerance)
