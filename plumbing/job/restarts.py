"""torchrun --max-restarts on several nodes, whose counts of restarts may differ."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from plumbing.ranks import RANK, WORLD_SIZE


def may_restart() -> bool:
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def name_attempt(store: dist.Store, limit: timedelta) -> str:
    """A new name that all ranks share: each takes a ticket, and the living rank 0 answers it."""
    if RANK > 0:
        ticket = store.add("tickets", 1)
        name = store.get(f"ticket/{ticket}").decode()
        store.add(name, 1)
        return name
    name = uuid.uuid4().hex
    answered = 0
    deadline = time.monotonic() + limit.total_seconds()
    while store.add(name, 0) < WORLD_SIZE - 1 and time.monotonic() < deadline:
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"ticket/{answered}", name)
        time.sleep(0.01)
    return name
