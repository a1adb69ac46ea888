"""--init-from a file that is not a whole checkpoint of ours: a state dict, .safetensors, or one without some names."""

import copy
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

Record = dict[str, Any]
EXPECTED = "--init-from takes a run's folder, a checkpoint, a .safetensors file, or a state dict from torch.save"


def read(path: Path) -> Record:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        cause = " ".join(str(error).split()).partition(". ")[0]  # torch goes on to advise an unsafe load
        problem = f"{path} is damaged, or is more than tensors and plain values ({cause})"
        raise SystemExit(f"error: {problem}; {EXPECTED}") from None
    if not isinstance(content, dict) or not any(isinstance(value, Tensor) for value in content.values()):
        raise SystemExit(f"error: {path} holds no state dict at its top level; {EXPECTED}")
    return content


def with_tied_names(model: nn.Module, weights: Record) -> Record:
    """A .safetensors file holds a tied weight under only one of its names."""
    tensors = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if isinstance(tensor, Tensor)}
    given = {tensor: weights[name] for name, tensor in tensors.items() if name in weights}
    whole = copy.copy(weights)
    whole.update({name: given[tensor] for name, tensor in tensors.items() if tensor in given and name not in weights})
    return whole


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
        raise SystemExit(f"error: {problem}; give load_some a rename=")
    fitting = with_tied_names(model, fitting)
    weights.update(fitting)
    model.load_state_dict(weights)
    return [name for name in weights if name not in fitting]
