"""--save-frozen=false: checkpoints that hold a digest in the place of each frozen weight."""

from torch import nn

from log_utils import Record
from plumbing.job.nested import fingerprint, is_dense, memory_of
from plumbing.step.weights import check_digests, is_average


def holders_of(name: str, parts: Record) -> list[str]:
    """The module and its averages, whose state dicts have the same keys."""
    return [name, *(other for other, part in parts.items() if is_average(part) and part.model is parts[name])]


class Frozen:
    """The frozen weights as a job builds them. One that has changed since, as a teacher's do, is saved after all."""

    def __init__(self, parts: Record) -> None:
        self.parts = parts
        self.built: dict[str, dict[str, int]] = {}
        for name, part in parts.items():
            weights = part.state_dict(keep_vars=True) if isinstance(part, nn.Module) else {}
            self.built[name] = {
                key: fingerprint(weight)
                for key, weight in weights.items()
                if isinstance(weight, nn.Parameter) and is_dense(weight) and not weight.requires_grad
            }

    def leave_out(self, content: Record) -> None:
        for name, built in self.built.items():
            for key, digest in built.items():
                holders = [content[holder] for holder in holders_of(name, self.parts)]
                is_averaged = len({memory_of(holder[key]) for holder in holders}) > 1
                if not is_averaged and fingerprint(holders[0][key]) == digest:
                    content.setdefault("frozen", {}).setdefault(name, {})[key] = digest
                    for holder in holders:
                        del holder[key]


def put_back(saved: Record, parts: Record) -> None:
    """Fills a checkpoint's gaps from the weights as they are built, if those are the same."""
    for name, digests in saved.get("frozen", {}).items():
        if name in parts:
            weights = parts[name].state_dict()
            check_digests(weights, digests, saved["path"])
            for holder in filter(saved.get, holders_of(name, parts)):
                saved[holder].update({key: weights[key] for key in digests})
