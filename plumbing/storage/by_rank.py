"""State that differs between the ranks, as a sharded optimizer's does. Rank 1's and up are saved under "ranks"."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from log_utils import Record
from plumbing.messages import fail, require, say
from plumbing.moving import to_host
from plumbing.ranks import RANK, WORLD_SIZE, gather
from plumbing.tensors import checksum


def gather_others(content: Record, differing: list[str], state: Record) -> Record:
    """On rank 0, the other ranks' state dicts of the parts that differ. A collective."""
    others = {}
    for name in differing:
        part, mine = state[name], content[name]
        if isinstance(part, nn.Module):
            checksums = gather(checksum(list(part.parameters())))
            fix = "change parameters alike on all ranks, and not from what one rank's micro-batches hold"
            require(len(set(checksums)) == 1, f"the ranks' copies of {name} have drifted apart; {fix}")
            mine = {key: mine[key] for key, _ in part.named_buffers() if key in mine}
        received: list[Any] = [None] * WORLD_SIZE
        if RANK == 0:
            dist.gather_object(None, received, dst=0)
        else:
            dist.gather_object(to_host(mine), dst=0)
        others[name] = received[1:]
    return others


def take_own(saved: Record, state: Record) -> None:
    """Puts this rank's state in the place of rank 0's. On another number of ranks, all go on from rank 0's."""
    optimizers = [name for name, part in state.items() if isinstance(part, torch.optim.Optimizer)]
    for name in saved["ranks"].keys() & state.keys():
        others = saved["ranks"][name]
        count = len(others) + 1
        if count != WORLD_SIZE and name in optimizers:
            fail(f"the checkpoint's {name} has a state for each of {count} ranks; resume on {count}")
        if count != WORLD_SIZE:
            say(f"the checkpoint's {name} differed between its {count} ranks; all now go on from rank 0's")
        if count == WORLD_SIZE and RANK > 0:
            own = others[RANK - 1]
            if isinstance(own, dict) and name not in optimizers:
                saved[name].update(own)  # of a module, only the buffers are there
            else:
                saved[name] = own
