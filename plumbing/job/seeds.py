"""Randomness as a function of the seed and of a place in the run, never of the rank."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from plumbing.job.scope import Scope

SETUP = -1  # training's micro-batches count up from 0, and validation's down from -2
LOADING, FORWARD = 0, 1  # what a micro-batch's numbers are drawn for
UPDATE, START = 2**30, 2**30 + 1  # and a step's
EPOCH = 2**31 + 2**30  # and those of a dataset's set_epoch


def accelerator() -> Any:
    """The module of the device in use, such as torch.cuda. None on a CPU and in a loader worker."""
    return Scope.current.accelerator or (torch.cuda if torch.cuda.is_initialized() else None)


def seed_all(seed: int, number: int, stream: int) -> None:
    """Counts the seeds rather than hashing them: 32-bit hashes would collide in a long run."""
    value = (seed * 0x9E3779B1 + 2 * number + stream) % 2**32
    torch.default_generator.manual_seed(value)  # torch.manual_seed is a hundred times slower
    device_module = accelerator()
    if device_module:
        device_module.manual_seed(value)
    random.seed(value)
    np.random.seed(value ^ 2**31)  # with torch's seed, numpy would draw torch's bits


def host_generators() -> dict[str, Any]:
    """The states of the generators that are not on a device."""
    return {"random": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the draws afterwards are the ones that were next."""
    states = host_generators()
    on_device = accelerator().get_rng_state() if accelerator() else None
    try:
        yield
    finally:
        random.setstate(states["random"])
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["torch"])
        if on_device is not None:
            accelerator().set_rng_state(on_device)
