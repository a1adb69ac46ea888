"""Notices a dataset or transform that draws from a generator of its own, which the loop cannot seed."""

import gc
import multiprocessing
import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch

from plumbing.data.indexed import MicroBatchReader
from plumbing.data.sources import Loading
from plumbing.job.console import warn
from plumbing.job.nested import fingerprint
from plumbing.job.seeds import SETUP, keeping_generators

EXAMPLES, SECONDS = 16, 1  # the most that is tried
MOST_OBJECTS = 5000  # searched for generators
DIFFERS = 3  # an exit code


def check_own_generators(dataset: Any, loading: Loading) -> None:
    """Loads a few examples twice from one seed, where the run itself would load them."""
    reader = MicroBatchReader(dataset, loading.collate, loading.seed)
    differs = differs_in_a_child(reader) if loading.workers else differs_here(reader)
    if differs:
        warn(
            "the same training example loads differently from the same seed, so the dataset, a transform or the "
            "collate function has a random generator of its own. Loader workers repeat its draws, and a resume is "
            "not exact. Use the global generators, or seed it for each example from random.getrandbits(32)."
        )


def loads_differently(reader: MicroBatchReader) -> bool:
    length = len(reader.dataset)
    deadline = time.monotonic() + SECONDS
    with suppress(Exception, SystemExit):  # training will meet it, and say it
        for turn in range(EXAMPLES):
            request = SETUP - turn, [turn * length // EXAMPLES]
            if fingerprint(reader[request]) != fingerprint(reader[request]):
                return True
            if time.monotonic() > deadline:
                break
    return False


def differs_in_a_child(reader: MicroBatchReader) -> bool:
    """A file that the dataset opened in this process would be shared by all the workers."""

    def look() -> None:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        torch.set_num_threads(1)
        os._exit(DIFFERS if loads_differently(reader) else 0)

    child = multiprocessing.get_context("fork").Process(target=look, daemon=True)
    child.start()
    child.join(5 * SECONDS)
    child.kill()
    child.join(SECONDS)
    return child.exitcode == DIFFERS


def differs_here(reader: MicroBatchReader) -> bool:
    with keeping_generators(), ExitStack() as undo:
        for put_back, state in generator_states(reader):
            undo.callback(put_back, state)
        return loads_differently(reader)


def generator_states(reader: MicroBatchReader) -> list[tuple[Callable[[Any], Any], Any]]:
    """Of the generators within reach of the dataset, its module and the collate function."""
    module = sys.modules.get(type(reader.dataset).__module__)
    waiting: deque[Any] = deque([reader.dataset, reader.collate, vars(module) if module else {}])
    states: list[Any] = []
    seen: set[int] = set()
    while waiting and len(seen) < MOST_OBJECTS:
        thing = waiting.popleft()
        kind = type(thing)  # isinstance would wake lazy proxies
        if id(thing) in seen or issubclass(kind, (type, ModuleType, torch.Tensor, random.SystemRandom)):
            continue
        seen.add(id(thing))
        if issubclass(kind, random.Random):
            states.append((thing.setstate, thing.getstate()))
        elif issubclass(kind, (torch.Generator, np.random.RandomState)):
            states.append((thing.set_state, thing.get_state()))
        elif issubclass(kind, np.random.Generator):
            bits = thing.bit_generator
            states.append((lambda state, bits=bits: setattr(bits, "state", state), bits.state))
        elif kind not in (list, tuple, dict, set) or len(thing) < 500:  # a long one holds examples
            waiting.extend(gc.get_referents(thing))
    return states
