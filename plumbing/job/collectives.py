"""Notices the collectives in a model's pass, such as a contrastive loss's gather or SyncBatchNorm's."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from plumbing.job.nested import tensors_in


class CollectiveWatch(TorchDispatchMode):
    """Notes the shapes that each collective is given. A pass may round differently under it, so keep no result."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[Any] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled part of the model would fall back to eager mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            self.shapes.append([tensor.shape for tensor in tensors_in(args)])
        return func(*args, **(kwargs or {}))
