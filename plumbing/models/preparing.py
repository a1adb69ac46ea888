"""Brings a model from build_model to where it can train."""

from collections.abc import Iterator

import torch
from torch import nn

from log_utils import Record
from plumbing.data.sources import Source, first_examples
from plumbing.messages import require
from plumbing.ranks import gather


def prepare_model(model: nn.Module, device: str, batches: Source) -> None:
    """Puts it on the device and in training mode, but for what was left frozen in eval mode."""
    asleep = [module for parent in frozen_modules(model) for module in parent.modules() if not module.training]
    model.to(device)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with torch.no_grad():  # DDP and the EMA need the weights, which a lazy layer makes in its first pass
            model.eval()(first_examples(batches, batches.cfg.micro_batch_size))
    model.train()
    for module in asleep:
        module.training = False


def frozen_modules(model: nn.Module) -> Iterator[nn.Module]:
    """One with buffers and no parameters has only its mode to show it, by differing from its parent's."""
    for parent in model.modules():
        for module in parent.children():
            is_trained = [parameter.requires_grad for parameter in module.parameters()]
            is_set_apart = parent.training and not module.training and list(module.buffers())
            if not any(is_trained) and (is_trained or is_set_apart):
                yield module


def optimized_parameters(model: nn.Module, optimizers: Record) -> list[nn.Parameter]:
    """The ones to clip: those that an optimizer holds, on any rank. A collective."""
    for name, optimizer in optimizers.items():
        require(isinstance(optimizer, torch.optim.Optimizer), f"{name} must be a torch.optim.Optimizer; subclass that")
    held = {p for optimizer in optimizers.values() for group in optimizer.param_groups for p in group["params"]}
    require(
        not any(parameter.requires_grad for parameter in held - set(model.parameters())),
        "an optimizer holds a parameter that is not the model's, whose gradient would be wrong; put it in the model",
    )
    names = set().union(*gather({name for name, parameter in model.named_parameters() if parameter in held}))
    return [parameter for name, parameter in model.named_parameters() if name in names]
