"""State that differs between the ranks, as a sharded optimizer's does. Rank 1's and up are saved under "ranks"."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Record = dict[str, Any]


def gather_others(content: Record, differing: list[str], state: Record, checksum: Callable[[Any], int]) -> Record:
    """On rank 0, the other ranks' state dicts of the parts that differ. A collective."""
    others = {}
    for name in differing:
        part, mine = state[name], content[name]
        if isinstance(part, nn.Module):
            refuse_drift(name, checksum(list(part.parameters())))
            mine = {key: mine[key] for key, _ in part.named_buffers() if key in mine}
        received: list[Any] = [None] * dist.get_world_size()
        if dist.get_rank() == 0:
            dist.gather_object(None, received, dst=0)
        else:
            dist.gather_object(tree_map_only(Tensor, Tensor.cpu, mine), dst=0)
        others[name] = received[1:]
    return others


def refuse_drift(name: str, checksum: int) -> None:
    checksums = [checksum] * dist.get_world_size()
    dist.all_gather_object(checksums, checksum)
    if len(set(checksums)) > 1:
        raise SystemExit(
            f"error: the ranks' copies of {name} have drifted apart; change parameters alike on all ranks, and not "
            "from what one rank's micro-batches hold"
        )


def take_own(saved: Record, state: Record) -> None:
    """Puts this rank's state in the place of rank 0's. On another number of ranks, all go on from rank 0's."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    optimizers = [name for name, part in state.items() if hasattr(part, "param_groups")]
    for name in saved["ranks"].keys() & state.keys():
        others = saved["ranks"][name]
        count = len(others) + 1
        if count != world_size and name in optimizers:
            raise SystemExit(f"error: the checkpoint's {name} has a state for each of {count} ranks; resume on {count}")
        if count != world_size and rank == 0:
            print(f"the checkpoint's {name} differed between its {count} ranks; all now go on from rank 0's")
        if count == world_size and rank > 0:
            own = others[rank - 1]
            if isinstance(own, dict) and name not in optimizers:
                saved[name].update(own)  # of a module, only the buffers are there
            else:
                saved[name] = own
