"""What each checkpoint says of its run, and the refusal of ranks or data that differ from it."""

from collections.abc import Mapping
from typing import Any, Protocol

from log_utils import HIDDEN, Record, exclude, hide_secrets
from plumbing.data.fingerprints import Fingerprint, fingerprint
from plumbing.data.sources import Source
from plumbing.data.splits import Splits
from plumbing.messages import require, say
from plumbing.moving import to_host
from plumbing.ranks import WORLD_SIZE, from_rank_zero, gather
from plumbing.records import is_same, plain
from plumbing.settings.configs import given_secrets
from plumbing.settings.flags import flag_name
from plumbing.settings.settling import LAUNCH_SETTINGS, changed_settings
from plumbing.storage.reading import FORMAT
from plumbing.tensors import map_leaves, without_numpy


class Checking(Protocol):
    seed: int
    eval_only: bool
    accept_new_data: bool


def describe_run(cfg: Checking, model_cfg: Any, data_cfg: Any, splits: Splits, saved: Record) -> Record:
    """Returns the header. A collective."""
    require(splits.train.length != 0, "the training set is empty; check the data's flags and build_datasets")
    sources = [splits.train, *splits.val]
    sizes = [f"{source.split} {'streamed' if source.length is None else source.length}" for source in sources]
    say(f"examples: {', '.join(sizes)}")
    config = hide_secrets(plain({"train": cfg, "model": model_cfg, "data": data_cfg}))
    for flag, change in changed_settings(saved["config"], config).items():
        say(f"{flag} changes from {change['from']} to {change['to']}")
    require(isinstance(splits.info, Mapping), "build_datasets must return a dict as its info; an empty one will do")
    info = map_leaves(without_numpy, to_host(dict(splits.info)))
    info = {key: hide_secrets(value) if isinstance(value, str) else value for key, value in info.items()}
    header: Record = {"format": FORMAT, "config": config, "info": info, "examples": [each.length for each in sources]}
    header["given_secrets"] = given_secrets([cfg, model_cfg, data_cfg])
    header["fingerprints"] = [fingerprint(source) for source in splits.val]
    if WORLD_SIZE > 1:
        refuse_ranks_that_differ(header, splits.train, saved)
    refuse_other_data(cfg, header, saved)
    return header


def refuse_ranks_that_differ(header: Record, train: Source, saved: Record) -> None:
    settings = exclude(*LAUNCH_SETTINGS)(header["config"]["train"] | header["config"]["model"])
    mine = data_facts(header) | {flag_name(name): value for name, value in settings.items()}
    mine |= {"the training set's size": train.length, "the checkpoint": saved.get("record")}
    mine["the training examples"] = Fingerprint(fingerprint(train))
    names = max(gather(differences(mine, from_rank_zero(lambda: mine))))
    fix = "give each the same flags and folder, and the whole data, in the same order: train.py does the splitting"
    require(not names, f"the ranks differ in {names}; {fix}")


def refuse_other_data(cfg: Checking, header: Record, saved: Record) -> None:
    """Than the checkpoint was trained and scored on, unless that is asked for. A collective."""
    if "info" not in saved:
        return
    then, now = saved["config"], header["config"]
    asks_for_other_data = cfg.eval_only and (now["data"] != then["data"] or cfg.seed != then["train"]["seed"])
    facts = data_facts({"info": saved["info"]} if asks_for_other_data else saved)
    names = max(gather(differences(data_facts(header), facts)))
    fix = "bring the old data back, or pass --accept-new-data to go on with all the state, and set best.pt aside"
    require(not names or cfg.accept_new_data, f"the checkpoint's data differs in {names}; {fix}")


def has_same_data(header: Record, other: Record) -> bool:
    return not differences(data_facts(header), data_facts(other))


def data_facts(header: Record) -> Record:
    facts = {f"info[{key!r}]": value for key, value in header["info"].items()}
    facts["the validation sets' sizes"] = header.get("examples", [])[1:] or None
    for number, parts in enumerate(header.get("fingerprints", []), start=1):
        facts[f"the examples of validation set {number}"] = Fingerprint(parts)
    return facts


def differences(mine: Record, theirs: Record) -> str:
    """The names of the facts that both know, and disagree on."""
    return ", ".join(sorted(name for name in mine if not may_be_same(mine[name], theirs.get(name))))


def may_be_same(mine: Any, theirs: Any) -> bool:
    if mine is None or theirs is None:
        return True
    if isinstance(mine, Fingerprint):
        return mine.matches(theirs)
    if isinstance(mine, str) and isinstance(theirs, str) and (HIDDEN in mine) != (HIDDEN in theirs):
        return True  # what counts as a secret depends on the environment too
    return is_same(mine, theirs)
