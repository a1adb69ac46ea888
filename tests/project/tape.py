"""A stand-in for CUDA's capture on a CPU. Like a graph, it repeats a pass's operations on the same memory."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    @classmethod
    def ignore_compile_internals(cls):
        """Lets a compiled model run as compiled."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))  # the memory, not the object
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, inputs, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, (args, kwargs), outputs in self.operations:
                for output, new in zip(tree_leaves(outputs), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(output, torch.Tensor) and output.data_ptr() != new.data_ptr():
                        output.data.copy_(new)


class TapeRecorder:
    """In the place of plumbing.step.graphs.replay.Recorder."""

    warming_up = nullcontext

    def __init__(self, device):
        self.device = device

    @contextmanager
    def recording(self):
        with Tape() as tape:
            yield tape
