"""Turns the objects in the loop's `state` into a checkpoint's content, and back."""

import copy
import io
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.messages import briefly, fail, require, say
from plumbing.models.buffers import fit_buffers
from plumbing.models.frozen import Frozen, put_back
from plumbing.ranks import RANK, WORLD_SIZE, gather
from plumbing.storage.by_rank import gather_others, take_own
from plumbing.storage.optimizers import describe_groups, load_optimizer
from plumbing.storage.reading import require_loadable
from plumbing.tensors import RUNNING_STATISTICS, checksum, is_dense, is_finite, leaves, move

CHECKPOINT_KEYS = ("step", "record", "score", "kept", "ranks", "frozen", "first_weights")


class Values(SimpleNamespace):
    """Numbers, lists and tensors of your own, for `state`: Values(best=math.inf, history=[])."""

    def state_dict(self) -> Record:
        return dict(vars(self))

    def load_state_dict(self, state: Record) -> None:
        """A tensor comes back on the device of the one that it replaces, or on the CPU."""
        for name, value in state.items():
            tensors = [leaf for leaf in leaves(getattr(self, name, None)) if isinstance(leaf, Tensor)]
            setattr(self, name, move(value, tensors[0].device.type) if tensors else value)


class State:
    """`parts` are the objects, by name. `header` is what each checkpoint says of the run."""

    def __init__(self, parts: Record, header: Record, save_frozen: bool = True) -> None:
        for name, part in parts.items():
            require(hasattr(part, "state_dict"), f"state[{name!r}] has no state_dict(); put it in a Values()")
            require(name not in (*header, *CHECKPOINT_KEYS), f"a checkpoint needs the name {name!r}; rename that part")
        self.parts = parts
        self.header = header
        self.names = set(parts)
        self.modules: Record = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
        self.weights = {(name, key): p for name, part in self.modules.items() for key, p in part.named_parameters()}
        self.must_be_finite = {key for (_, key), weight in self.weights.items() if is_finite(weight)}  # not a mask
        optimizers = {name: part for name, part in parts.items() if hasattr(part, "param_groups")}
        self.built_with = {name: describe_groups(optimizer, self.weights) for name, optimizer in optimizers.items()}
        self.frozen = None if save_frozen else Frozen(parts)
        probe = io.BytesIO()  # now, and not at the first save
        torch.save([header, [part.state_dict() for part in parts.values() if type(part) is Values]], probe)
        require_loadable(io.BytesIO(probe.getvalue()))

    def restore(self, saved: Record) -> None:
        """For a new run, `saved` holds no state."""
        if "record" not in saved:
            return
        if saved.get("frozen"):
            put_back(saved, self.parts)
        if saved.get("ranks"):
            take_own(saved, self.parts)
        for name in self.modules | self.built_with | self.parts:  # an EMA or a scheduler rests on the first two
            try:
                self.load(name, self.parts[name], saved)
            except (RuntimeError, ValueError, KeyError) as error:
                fail(f"the checkpoint's {name} does not fit: {briefly(error)}; go back to its code and settings")

    def load(self, name: str, part: Any, saved: Record) -> None:
        then, now = saved.get("config", {}), self.header.get("config", {})
        if name not in saved:
            say(f"the checkpoint has no {name}, so that starts afresh")
            if hasattr(part, "averages"):
                part.load_state_dict(part.model.state_dict())
        elif name in self.built_with:
            has_same_types = all(saved.get(m, {}).get(key, p).dtype == p.dtype for (m, key), p in self.weights.items())
            load_optimizer(part, saved[name], self.built_with[name], has_same_types)
        elif name in self.modules or hasattr(part, "averages"):
            if name in self.modules and then.get("model") == now.get("model"):
                fit_buffers(part, saved[name])
            part.load_state_dict(saved[name])
        elif hasattr(part, "optimizer") and then.get("train", {}).get("lr") != now.get("train", {}).get("lr"):
            raise ValueError("a scheduler's saved state would win over another --lr")
        else:
            part.load_state_dict(copy.deepcopy(saved[name]))  # so that it leaves the mapped file

    def collect(self) -> Record:
        """Each part's state dict, whole on rank 0. Under "ranks" is what the other ranks have differently."""
        content = {}
        for name, part in self.parts.items():
            is_spread = hasattr(part, "consolidate_state_dict")  # torch's ZeroRedundancyOptimizer
            if is_spread:
                part.consolidate_state_dict(to=0)
            if RANK == 0 or not is_spread:
                content[name] = part.state_dict()
                if name in self.built_with:
                    content[name] = content[name] | {"built_with": self.built_with[name]}
        if WORLD_SIZE > 1:
            ranks = gather({name: checksum(part) for name, part in content.items()})
            differing = [name for name in ranks[-1] if len({checksums[name] for checksums in ranks}) > 1]
            if differing:
                content["ranks"] = gather_others(content, differing, self.parts)
        if self.frozen and RANK == 0:
            self.frozen.leave_out(content)
        return content

    def require_finite(self, content: Record) -> None:
        for name in self.names:
            for key, value in content[name].items() if isinstance(content[name], Mapping) else []:
                if is_dense(value) and not is_finite(value):  # a buffer may hold -inf on purpose
                    is_bad = key in self.must_be_finite or str(key).endswith(RUNNING_STATISTICS) or value.isnan().any()
                    require(not is_bad, f"{key} is not finite at step {content['step']}, unsaved; use a lower --lr")

    def require_no_late_part(self) -> None:
        require(self.parts.keys() == self.names, "a resume would lack a late part; fill `state` above folder.resume()")


def restore_for_scoring(parts: Record, header: Record, saved: Record) -> None:
    """Restores what validation may look at."""
    needed = {name: part for name, part in parts.items() if name != "batches" and not hasattr(part, "param_groups")}
    State(needed, header).restore(saved)
