"""Gradients of 0, for a rank with no micro-batch and for a micro-batch with no weight."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def zero_loss(net: nn.Module) -> Any:
    """Its backward pass gives each trained parameter a gradient of 0.

    It reaches them in reverse, and DDP takes that for the order of real passes, in which embeddings come last.
    """
    embeddings = [module for module in net.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))]
    parameters = dict.fromkeys(parameter for module in [*embeddings, net] for parameter in module.parameters())
    return sum(parameter.flatten()[:0].sum().real for parameter in parameters if parameter.requires_grad)


@contextmanager
def muting_if_empty(parameters: list[nn.Parameter], weight: Tensor | float) -> Iterator[None]:
    """A mean over nothing is no reason to skip a step, so its gradients count as 0. It does not wait for the device."""
    is_empty = torch.as_tensor(weight == 0)

    def mute(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else torch.where(is_empty, 0, gradient)

    with ExitStack() as hooks:
        if not is_empty.is_cpu or is_empty:
            for parameter in parameters:
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(mute))
        yield
