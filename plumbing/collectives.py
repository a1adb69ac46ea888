"""Notices the collectives in a model's pass, such as a contrastive loss's gather or SyncBatchNorm's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import profiler


@contextmanager
def noting_collectives() -> Iterator[list[Any]]:
    """Afterwards, the list has the shapes that each collective was given."""
    shapes: list[Any] = []
    if torch.autograd._profiler_enabled():  # a second one would end the user's
        yield shapes
        return
    with profiler.profile(record_shapes=True) as profile:
        yield shapes
    for event in profile.kineto_results.events():
        if event.name().startswith(("gloo:", "nccl:")):
            shapes.append(event.shapes())
