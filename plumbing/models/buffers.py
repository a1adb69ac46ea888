"""Buffers whose shape a run has changed."""

import torch
from torch import Tensor, nn

from log_utils import Record


def fit_buffers(model: nn.Module, weights: Record) -> None:
    """Makes room for buffers that passes have resized or filled in, which load_state_dict would refuse."""
    device = next(model.parameters(), torch.empty(0)).device
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():  # named_buffers() leaves out those that are None
            wanted = weights.get(f"{prefix}.{name}".lstrip("."))
            if isinstance(wanted, Tensor) and (buffer is None or buffer.shape != wanted.shape):
                setattr(module, name, wanted.to(device, copy=True))
