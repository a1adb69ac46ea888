"""--save-frozen=false: checkpoints that hold a digest in the place of each large frozen weight."""

import copy

from torch import nn

from log_utils import Record
from plumbing.digests import digest
from plumbing.messages import fail
from plumbing.models.kinds import Average
from plumbing.tensors import is_dense

MOST_BYTES_SAVED = 2**20  # in a weight that is saved all the same: one that is computed may round otherwise next time


def holders_of(name: str, state: Record) -> list[str]:
    """The module and its averages, whose state dicts have the same keys."""
    averages = [other for other, part in state.items() if isinstance(part, Average) and part.model is state[name]]
    return [name, *averages]


class Frozen:
    """The frozen weights as a job builds them. One that has changed since, as a teacher's do, is saved after all."""

    def __init__(self, state: Record) -> None:
        self.state = state
        self.built: dict[str, dict[str, int]] = {}
        for name, part in state.items():
            weights = part.state_dict(keep_vars=True) if isinstance(part, nn.Module) else {}
            frozen = {key: w for key, w in weights.items() if isinstance(w, nn.Parameter) and not w.requires_grad}
            large = {key: w for key, w in frozen.items() if is_dense(w) and w.nbytes > MOST_BYTES_SAVED}
            self.built[name] = {key: digest(w.detach()) for key, w in large.items()}

    def leave_out(self, content: Record) -> None:
        for name, built in self.built.items():
            for key, as_built in built.items():
                holders = [content[holder] for holder in holders_of(name, self.state)]
                is_averaged = len({holder[key].data_ptr() for holder in holders}) > 1
                if not is_averaged and digest(holders[0][key]) == as_built:
                    content.setdefault("frozen", {}).setdefault(name, {})[key] = as_built
                    for holder in holders:
                        del holder[key]


def with_frozen(weights: Record, module: nn.Module, digests: dict[str, int], source: str) -> Record:
    """Fills the gaps in `weights` from the module as it is built, if that has what was left out."""
    built = module.state_dict()
    for key, wanted in digests.items():
        if key not in built or digest(built[key]) != wanted:
            fail(
                f"{source} was saved without the frozen {key}, which build_model now gives otherwise; bring "
                "back the code, --seed, threads and files that its run began with, and keep first_weights.pt beside it"
            )
    whole = copy.copy(weights)
    whole.update({key: built[key] for key in digests})
    return whole


def put_back(saved: Record, state: Record) -> None:
    for name in saved["frozen"].keys() & state.keys():
        for holder in saved.keys() & holders_of(name, state):
            saved[holder] = with_frozen(saved[holder], state[name], saved["frozen"][name], "the checkpoint")


def first_weights_of(saved: Record) -> Record:
    """For a new run: the checkpoint's weights, the frozen ones that its own run began from, and the rest's digests."""
    began_from = saved.get("first_weights", {}).get("ema", {})
    digests = saved["frozen"].get("model", {})
    found = {key: began_from[key] for key in digests if key in began_from}
    return {"ema": found | saved["ema"], "frozen": {key: digests[key] for key in digests.keys() - found}}
