"""The things that a checkpoint holds: gathering their state dicts from the ranks, and loading them again."""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from log_utils import Record
from plumbing.job.console import fail, say, warn
from plumbing.job.nested import checksum, is_finite, is_float, map_leaves, move, on_host, tensors_in
from plumbing.job.ranks import RANK, WORLD_SIZE, from_every_rank
from plumbing.saving.files import check_savable
from plumbing.step.optimizers import (
    follows_the_step,
    parameters_of,
    replay,
    schedulers_of,
    settings_of,
    undo_casts,
    with_changes,
    with_settings,
)
from plumbing.step.weights import RUNNING_STATISTICS, buffer_places, fit_buffers, is_average

RESERVED = {"format", "step", "record", "score", "config", "info", "examples", "kept", "settled", "ranks", "path"}
LOOPS_OWN = ("batches", "gradients", "bad_steps", "scaler")  # right as they are built, if a file lacks them


class Values(SimpleNamespace):
    """Numbers, lists and tensors of your own, for `state`: Values(best=math.inf, history=[])."""

    def state_dict(self) -> Record:
        return dict(vars(self))

    def load_state_dict(self, state: Record) -> None:
        """A tensor comes back on the device of the value that it replaces, or on the CPU."""
        for name, value in state.items():
            tensors = tensors_in(getattr(self, name, None))
            setattr(self, name, move(value, tensors[0].device) if tensors else value)


def is_weights(part: Any) -> bool:
    return isinstance(part, nn.Module) or is_average(part)


def non_finite_names(weights: Record) -> set[str]:
    return {name for name, value in weights.items() if is_float(value) and not is_finite(value)}


def differing(things: Record) -> list[str]:
    """The names of those that are not the same on all ranks. A collective."""
    ranks = from_every_rank({name: checksum(thing) for name, thing in things.items()})
    return [name for name in things if len({checksums[name] for checksums in ranks}) > 1]


class State:
    def __init__(self, parts: Record) -> None:
        self.parts = dict(parts)
        for name, part in parts.items():
            if name in RESERVED or not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                fail(f"`state` cannot hold {name!r}; it needs state_dict(), load_state_dict() and a name of its own")
        self.built_with = {name: settings_of(part) for name, part in parts.items() if hasattr(part, "param_groups")}
        self.small = [
            name for name in parts if not is_weights(parts[name]) and name not in (*self.built_with, "batches")
        ]
        small = {name: parts[name].state_dict() for name in self.small}
        check_savable(small)

        # What is built infinite, such as a mask, may stay so. Any buffer but a running statistic may become so.
        modules = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
        self.masks = {key for part in modules.values() for key in non_finite_names(part.state_dict())}
        self.masks |= {key for part in small.values() if isinstance(part, dict) for key in non_finite_names(part)}
        places = [place for part in modules.values() for place in buffer_places(part)]
        self.free_buffers = {key for key, _, name in places if name not in RUNNING_STATISTICS}

    def check_finite(self, content: Record, step: int) -> None:
        for name in self.parts:
            part = content[name] if isinstance(content[name], dict) else {}
            for key in sorted(non_finite_names(part) - self.masks):
                if key not in self.free_buffers or part[key].isnan().any():
                    fail(f"{key} is not finite at step {step}, which was not saved; resume with a lower --lr")

    def signature(self, with_weights: bool = False) -> int:
        """Changes with all but the optimizers' tensors."""
        groups = [settings_of(self.parts[name]) for name in self.built_with]
        weights = [part.state_dict() for part in self.parts.values() if with_weights and is_weights(part)]
        return checksum([groups, weights, [self.parts[name].state_dict() for name in self.small]])

    def gather(self) -> Record:
        """Every part's state dict, whole on rank 0. Under "ranks" is what the other ranks have differently."""
        content: Record = {}
        own: Record = {}  # what each rank may have differently
        for name, part in self.parts.items():
            if hasattr(part, "consolidate_state_dict"):  # torch's ZeroRedundancyOptimizer
                part.consolidate_state_dict(to=0)
                content[name] = with_settings(part.state_dict(), self.built_with[name]) if RANK == 0 else {}
            else:
                content[name] = part.state_dict()
                if name in self.built_with and "param_groups" in content[name]:
                    content[name] = with_settings(content[name], self.built_with[name])
                if not is_weights(part):
                    own[name] = content[name]
                elif isinstance(part, nn.Module) and name != "model":  # DDP gives all ranks the model's from rank 0
                    own[name] = {key: content[name][key] for key, _, _ in buffer_places(part) if key in content[name]}
        if WORLD_SIZE > 1:
            self.check_replicas()
            for name in differing(own):
                content.setdefault("ranks", {})[name] = self.from_other_ranks(name, own[name])
        return content

    def check_replicas(self) -> None:
        parameters = {name: list(part.parameters()) for name, part in self.parts.items() if isinstance(part, nn.Module)}
        for name in differing(parameters):
            warn(
                f"the ranks' copies of {name} have drifted apart, and only rank 0's is saved. Change parameters alike "
                "on all ranks, and not from what one rank's micro-batches hold."
            )

    def from_other_ranks(self, name: str, mine: Any) -> list[Any]:
        if name in self.built_with:
            warn(f"{name} differs between the ranks. Each one's is saved, so resume on {WORLD_SIZE} processes.")
        received: list[Any] = [None] * WORLD_SIZE
        dist.gather_object(on_host(mine) if RANK else None, None if RANK else received, dst=0)
        return [] if RANK else received[1:]

    def own_share(self, name: str, saved: Record) -> Any:
        others = saved.get("ranks", {}).get(name)
        if others and len(others) + 1 == WORLD_SIZE:
            if RANK and is_weights(self.parts[name]):
                saved[name].update(others[RANK - 1])  # its own buffers
                return saved[name]
            return others[RANK - 1] if RANK else saved[name]
        if others and name in self.built_with:
            count = len(others) + 1
            fail(f"the checkpoint's {name} has a state for each of {count} ranks; resume on {count} processes")
        if others:
            warn(f"the checkpoint's {name} differed between its {len(others) + 1} ranks; all now start from rank 0's")
        elif name in self.built_with and self.is_dealt_out(name):
            fail(f"each rank's {name} holds other parameters, but the checkpoint has one state; use --init-from")
        return saved[name]

    def is_dealt_out(self, name: str) -> bool:
        modules = [part for part in self.parts.values() if isinstance(part, nn.Module)]
        numbers = {id(p): number for module in modules for number, p in enumerate(module.parameters())}
        held = [numbers.get(id(p)) for p in parameters_of(self.parts[name])]
        return any(other != held for other in from_every_rank(held))

    def name_of(self, thing: Any) -> str:
        return next((name for name, part in self.parts.items() if part is thing), "")

    def can_replay(self, part: Any) -> bool:
        """Only an optimizer's sole scheduler: with another, the rate depends on how the two took turns."""
        if not follows_the_step(part) or not self.name_of(part.optimizer):
            return False
        return len(schedulers_of(part.optimizer, self.parts)) == 1

    def load(self, name: str, saved: Record, same_model: bool, same_flags: bool) -> None:
        part = self.parts[name]
        has_content = name in saved and not (isinstance(saved[name], dict) and not saved[name])  # a scaler that was off
        if self.can_replay(part) and "step" in saved and (name not in saved or not same_flags):
            built = self.built_with[self.name_of(part.optimizer)]
            replay(part, [group["lr"] for group in built], saved.get(name, {}).get("last_epoch", saved["step"]))
        elif has_content or name in saved.get("ranks", {}):
            content = self.own_share(name, saved)
            self.load_part(name, content, same_model)
            if name in self.built_with and "state" in content and self.has_saved_types(saved):
                undo_casts(part, content)
        elif is_average(part) and self.name_of(part.model) in saved:
            part.load_state_dict(saved[self.name_of(part.model)])
        elif name not in saved and name not in LOOPS_OWN and "step" in saved:
            say(f"the checkpoint has no {name}, so that starts afresh")

    def has_saved_types(self, saved: Record) -> bool:
        """Where the weights are now built in another type, the optimizer's state must follow them."""
        modules = {name: part for name, part in self.parts.items() if isinstance(part, nn.Module) and name in saved}
        pairs = [(p, saved[name].get(key, p)) for name, part in modules.items() for key, p in part.named_parameters()]
        return all(now.dtype == then.dtype for now, then in pairs)

    def load_part(self, name: str, content: Any, same_model: bool) -> None:
        """Leaves no tensor in the mapped file, which will be pruned."""
        part = self.parts[name]
        if isinstance(part, nn.Module) and same_model:
            fit_buffers(part, content)
        if name in self.built_with:
            stays_on_host = any(parameter.is_cpu for parameter in parameters_of(part))

            def own(leaf: Any) -> Any:
                return leaf.clone() if isinstance(leaf, Tensor) and (stays_on_host or leaf.numel() == 1) else leaf

            content = map_leaves(own, content)
            content = with_changes(content, self.built_with[name]) if "param_groups" in content else content
        elif not is_weights(part):
            content = on_host(content, clone=True)
        part.load_state_dict(content)
