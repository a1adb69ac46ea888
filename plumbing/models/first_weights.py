"""Loads the weights of --init-from into a model."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

from log_utils import Record
from plumbing.messages import briefly, fail
from plumbing.models.buffers import fit_buffers
from plumbing.models.frozen import with_frozen


def load_first_weights(model: nn.Module, file: Record | None, model_settings: Record) -> None:
    """Those of --init-from, at a resume too: frozen weights and a reference copy rest on them."""
    if not file:
        return
    weights = file["ema"]
    if file.get("settings") == model_settings:
        fit_buffers(model, weights)
    if file.get("frozen"):
        weights = with_frozen(weights, model, file["frozen"], "--init-from")
    if weights.keys() < model.state_dict().keys():
        weights = with_tied_names(model, weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        fix = "Pass the flags that it was made with. To load only some weights, see docs/recipes.md"
        fail(f"the file of --init-from does not fit the model: {briefly(error)} {fix}")


def load_some(model: nn.Module, file: Record | None, rename: Callable[[str], str] = str) -> list[str]:
    """Loads the weights whose names and shapes fit, and returns the model's names that they leave as they were."""
    if not file:
        return []
    weights = model.state_dict()
    shapes = {name: weight.shape for name, weight in weights.items() if isinstance(weight, Tensor)}
    given = {name if name in weights else rename(name): value for name, value in file["ema"].items()}
    fitting = {name: value for name, value in given.items() if name in shapes and value.shape == shapes[name]}
    if not fitting:
        problem = f"no weight of --init-from fits the model: it has {min(given)}, and the model has {min(shapes)}"
        fail(f"{problem}; give load_some a rename=")
    fitting = with_tied_names(model, fitting)
    weights.update(fitting)
    model.load_state_dict(weights)
    return [name for name in weights if name not in fitting]


def with_tied_names(model: nn.Module, weights: Record) -> Record:
    """A .safetensors file holds a tied weight under only one of its names."""
    tensors = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if isinstance(tensor, Tensor)}
    given = {tensor: weights[name] for name, tensor in tensors.items() if name in weights}
    whole = copy.copy(weights)
    whole.update({name: given[tensor] for name, tensor in tensors.items() if tensor in given and name not in weights})
    return whole
