"""Lets validation and samples use a model, and then puts it back as it was."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.messages import Spoiled, require
from plumbing.models.buffers import fit_buffers
from plumbing.ranks import WORLD_SIZE
from plumbing.tensors import checksum, is_dense, memory_of

MOST_COPIED_BYTES = 2**28  # of a model whose frozen weights are all put back after a validation


def snapshot(model: nn.Module, parameters: Iterable[Tensor] = ()) -> Callable[[], None]:
    """Returns a function that puts back the model's attributes, types and buffers, and the values of `parameters`."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    for own in attributes.values():
        own |= {registry: copy.copy(own[registry]) for registry in ("_parameters", "_buffers", "_modules")}
    tensors = filter(is_dense, [*model.parameters(), *model.buffers()])
    memory = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
    writable = [buffer for buffer in model.buffers() if is_dense(buffer) and 0 not in buffer.stride()]
    values = [(tensor, tensor.detach().clone()) for tensor in [*parameters, *writable]]

    @torch.no_grad()
    def put_back() -> None:
        for module, own in attributes.items():
            vars(module).clear()
            vars(module).update(own)
        for tensor, data, requires_grad in memory:
            tensor.data = data
            tensor.requires_grad = requires_grad
        for tensor, value in values:
            tensor.copy_(value)

    return put_back


@contextmanager
def evaluating(model: nn.Module, weights: Record) -> Iterator[None]:
    """Inside, the model is in eval mode with `weights`. Afterwards it is as it was.

    Large frozen weights are not copied but watched, unless they are swapped or known to change.
    """
    restless = [m for m in model.modules() if type(m).train is not nn.Module.train or getattr(m, "max_norm", None)]
    copied = {parameter for module in restless for parameter in module.parameters(recurse=False)}
    is_small = sum(parameter.nbytes for parameter in filter(is_dense, model.parameters())) < MOST_COPIED_BYTES
    for name, parameter in model.named_parameters():
        if is_small or parameter.requires_grad or memory_of(weights.get(name, parameter)) != memory_of(parameter):
            copied.add(parameter)
    checksums = {name: checksum(parameter) for name, parameter in model.named_parameters() if parameter not in copied}
    nodes = hooked_nodes(model)
    was_training = model.training
    put_back = snapshot(model, copied)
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
        model.train(was_training)
        put_back()
        for name, before in checksums.items():
            if checksum(model.get_parameter(name)) != before:
                raise Spoiled(f"error: validating or sampling has changed the frozen {name}, so this step is not saved")
    require(hooked_nodes(model) == nodes, "validating or sampling has cast a weight's .data; use model.to(), or a copy")


def hooked_nodes(model: nn.Module) -> list[Any]:
    """DDP's hooks lie on these, and are lost if a weight's own type or device changes even for a moment."""
    trained = [parameter for parameter in filter(is_dense, model.parameters()) if parameter.requires_grad]
    return [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in trained if WORLD_SIZE > 1]
