"""Lets validation and samples use a model, and then leaves it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from log_utils import Record
from plumbing.messages import require
from plumbing.models.buffers import fit_buffers
from plumbing.models.snapshots import snapshot
from plumbing.ranks import WORLD_SIZE
from plumbing.tensors import is_dense


@contextmanager
def evaluating(model: nn.Module, weights: Record) -> Iterator[None]:
    """Inside, the model is in eval mode with `weights`. Its own wait in host memory, as a sample may change any."""
    modes = {module: module.training for module in model.modules()}
    nodes = hooked_nodes(model)
    put_back = snapshot(model, model.parameters(), is_thorough=True)
    overwrote = torch.__future__.get_overwrite_module_params_on_conversion()
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # so that model.to() casts copies
    try:
        fit_buffers(model, weights)
        model.load_state_dict(weights)
        model.eval()
        yield
    except RuntimeError as error:
        if "require grad" in str(error):
            error.add_note("Validation has no gradients: put that part of the model under `torch.enable_grad()`.")
        raise
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(overwrote)
        model.train(modes[model])  # it may undo what eval() did, by a flag that no snapshot sees
        put_back()
        model.train(modes[model])  # and it may have replaced a cache, which has just come back
        for module, is_training in modes.items():
            module.training = is_training
    require(hooked_nodes(model) == nodes, "validating or sampling has cast a weight's .data; use model.to(), or a copy")


def hooked_nodes(model: nn.Module) -> list[Any]:
    """DDP's hooks lie on these, and are lost if a weight's own type or device changes even for a moment."""
    trained = [parameter for parameter in filter(is_dense, model.parameters()) if parameter.requires_grad]
    return [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in trained if WORLD_SIZE > 1]
