"""Turns the objects in the loop's `state` into a checkpoint's content, and back."""

import copy
import io
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.messages import briefly, fail, require, say
from plumbing.models.buffers import fit_buffers
from plumbing.models.frozen import Frozen, put_back
from plumbing.models.kinds import Average, Scheduler
from plumbing.moving import move
from plumbing.ranks import RANK, WORLD_SIZE, gather
from plumbing.records import is_same
from plumbing.settings.settling import changed_settings
from plumbing.storage.by_rank import gather_others, take_own
from plumbing.storage.optimizers import describe_groups, load_optimizer
from plumbing.storage.reading import require_loadable
from plumbing.tensors import RUNNING_STATISTICS, checksum, is_dense, is_finite, leaves, map_leaves, without_numpy

CHECKPOINT_KEYS = ("step", "record", "score", "kept", "ranks", "frozen", "first_weights", "schedulers")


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
        """A collective, which refuses now what a save would refuse later."""
        for name, part in parts.items():
            require(hasattr(part, "state_dict"), f"state[{name!r}] has no state_dict(); put it in a Values()")
            require(name not in (*header, *CHECKPOINT_KEYS), f"a checkpoint needs the name {name!r}; rename that part")
        self.parts = parts
        self.header = header
        self.names = set(parts)
        self.modules = self.parts_that_are(nn.Module)
        self.weights = {(name, key): p for name, part in self.modules.items() for key, p in part.named_parameters()}
        optimizers = self.parts_that_are(torch.optim.Optimizer)
        self.built_with = {name: describe_groups(optimizer, self.weights) for name, optimizer in optimizers.items()}
        self.frozen = None if save_frozen else Frozen(parts)

        as_built = self.state_dicts()
        self.schedulers = {name: copy.deepcopy(as_built[name]) for name in self.parts_that_are(Scheduler)}
        self.may_be_infinite = {key for key, _ in not_finite(as_built)}  # such as a mask
        probe = io.BytesIO()
        torch.save(map_leaves(lambda leaf: None if isinstance(leaf, Tensor) else leaf, [header, as_built]), probe)
        require_loadable(io.BytesIO(probe.getvalue()))

    def parts_that_are(self, kind: type) -> Record:
        return {name: part for name, part in self.parts.items() if isinstance(part, kind)}

    def restore(self, saved: Record) -> None:
        """For a new run, `saved` holds no state."""
        if "record" not in saved:
            return
        self.refuse_other_schedule(saved)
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
        if name not in saved:
            say(f"the checkpoint has no {name}, so that starts afresh")
            if isinstance(part, Average):
                part.load_state_dict(part.model.state_dict())
        elif name in self.built_with:
            has_same_types = all(saved.get(m, {}).get(key, p).dtype == p.dtype for (m, key), p in self.weights.items())
            load_optimizer(part, saved[name], self.built_with[name], has_same_types)
        elif name in self.modules or isinstance(part, Average):
            then, now = (each.get("config", {}).get("model") for each in (saved, self.header))
            if name in self.modules and then == now:
                fit_buffers(part, saved[name])
            part.load_state_dict(saved[name])
        else:
            part.load_state_dict(copy.deepcopy(saved[name]))  # so that it leaves the mapped file

    def refuse_other_schedule(self, saved: Record) -> None:
        """A saved state wins over a new scheduler's settings, and a cosine would climb again past its old end."""
        changed = changed_settings(saved.get("config", {}), self.header.get("config", {}))
        for name in self.schedulers.keys() & saved.keys():
            as_built = saved.get("schedulers", {}).get(name)
            suspects = {"--lr"} if as_built else {"--lr", "--steps"}  # older checkpoints do not tell
            if as_built and not is_same(as_built, self.schedulers[name]):
                suspects = set(changed)
            flags = " or ".join(sorted(suspects & changed.keys()))
            fix = "start a new run with --init-from, or put the schedule in lr_factor"
            require(not flags, f"the saved state of {name} would win over another {flags}; {fix}")

    def state_dicts(self) -> Record:
        """This rank's. A collective."""
        content = {}
        for name, part in self.parts.items():
            is_spread = hasattr(part, "consolidate_state_dict")  # ZeroRedundancyOptimizer, whose import is slow
            if is_spread:
                part.consolidate_state_dict(to=0)
            if RANK == 0 or not is_spread:
                content[name] = part.state_dict()
                if name in self.built_with:
                    content[name] = content[name] | {"built_with": self.built_with[name]}
        return map_leaves(without_numpy, content)

    def collect(self) -> Record:
        """A checkpoint's content, whole on rank 0. Under "ranks" is what the other ranks have differently."""
        content = self.state_dicts()
        if WORLD_SIZE > 1:
            ranks = gather({name: checksum(part) for name, part in content.items()})
            differing = [name for name in ranks[-1] if len({checksums[name] for checksums in ranks}) > 1]
            if differing:
                content["ranks"] = gather_others(content, differing, self.parts)
        if self.schedulers:
            content["schedulers"] = self.schedulers
        if self.frozen and RANK == 0:
            self.frozen.leave_out(content)
        return content

    def require_finite(self, content: Record) -> None:
        """A buffer may come to hold -inf on purpose, and whatever was not finite as built may stay so."""
        parameters = {key for _, key in self.weights}
        for key, value in not_finite({name: content[name] for name in self.names}):
            is_bad = key in parameters or str(key).endswith(RUNNING_STATISTICS) or value.isnan().any()
            if is_bad and key not in self.may_be_infinite:
                fail(f"{key} is not finite at step {content['step']}, unsaved; use a lower --lr")

    def require_no_late_part(self) -> None:
        require(self.parts.keys() == self.names, "a resume would lack a late part; fill `state` above folder.resume()")


def not_finite(content: Record) -> Iterator[tuple[Any, Tensor]]:
    for part in content.values():
        for key, value in part.items() if isinstance(part, Mapping) else []:
            if is_dense(value) and not is_finite(value):
                yield key, value


def restore_for_scoring(parts: Record, header: Record, saved: Record) -> None:
    """Restores what validation may look at."""
    of_training = (torch.optim.Optimizer, Scheduler)
    needed = {name: part for name, part in parts.items() if name != "batches" and not isinstance(part, of_training)}
    State(needed, header).restore(saved)
