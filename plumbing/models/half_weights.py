"""Models whose trained weights are built in 16 bits, in which small updates and late micro-batches would round away."""

from typing import Any

from torch import nn

from plumbing.messages import say
from plumbing.tensors import HALF_TYPES

AMP_OF = {dtype: name for name, dtype in HALF_TYPES.items()}


def widen_half_weights(model: nn.Module, amp: str) -> Any:
    """Casts the trained layers to float32, and returns the AMP to use. Large frozen layers stay as they are."""
    if not trains_half_weights(model):
        return amp
    say("the trained 16-bit weights are now float32; if the model's inputs are 16-bit, pass --amp bf16")
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        is_norm = all(parameter.ndim <= 1 for parameter in own)  # which cannot mix types on a CPU
        if is_norm or any(parameter.requires_grad for parameter in own):
            for tensor in [*own, *module.buffers(recurse=False)]:
                if tensor.dtype in AMP_OF:
                    tensor.data = tensor.data.float()
                    tensor.is_widened = True  # type: ignore[attr-defined]
    narrow = [parameter.dtype for parameter in model.parameters() if parameter.dtype in AMP_OF]
    return AMP_OF[narrow[0]] if narrow and amp == "off" else amp  # only autocast lets the two kinds of layer meet


def mixes_types(model: nn.Module) -> bool:
    """Was it built with 16-bit weights? Then it, or its inputs, may need autocast wherever it is called."""
    return any(parameter.dtype in AMP_OF or hasattr(parameter, "is_widened") for parameter in model.parameters())


def trains_half_weights(model: nn.Module) -> bool:
    return any(parameter.requires_grad and parameter.dtype in AMP_OF for parameter in model.parameters())
