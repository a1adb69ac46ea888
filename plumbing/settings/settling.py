"""Settles this job's flags with the settings of the checkpoint that it goes on from."""

import re
from typing import Any

from log_utils import Record, exclude, hide_secrets
from plumbing.job.trackers import tracker_names
from plumbing.messages import require, say
from plumbing.records import is_same, plain
from plumbing.settings.configs import make_config
from plumbing.settings.flags import defaults_of, flag_name
from plumbing.settings.sizes import fit_micro_batch_size

# These belong to the machine or the occasion, so a resume does not take them from the checkpoint.
LAUNCH_SETTINGS = ("out_dir", "eval_only", "accept_new_data", "device", "workers", "timeout")


def settle_configs(sections: dict[str, Any], flags: dict[str, str], saved: Record) -> list[Any]:
    """The three sections' settings. Says which of the saved ones stay although no flag gives them."""
    configs = []
    given = {*flags, "steps", "epochs"} if flags.keys() & {"steps", "epochs"} else set(flags)  # either sets both
    for section, cls in sections.items():
        then = dict(saved["config"].get(section, {}))
        if section == "train":
            then = exclude(*LAUNCH_SETTINGS)(then)
            # A run's folder may be a stranger's, so only this job's own flag may name a module to import.
            then["trackers"] = ",".join(re.findall(r"(?:^|,)\s*(\w+)\s*(?=,|$)", then.get("trackers", ""))) or "none"
        config = make_config(cls, flags, then)
        resumed = make_config(cls, {}, plain(config))
        for name, default in defaults_of(cls).items():
            value = getattr(config, name)
            is_lasting = repr(value) == repr(getattr(resumed, name)) or value == getattr(resumed, name)
            require(is_lasting, f"a resume would read {flag_name(name)} as another value; give the field a plain type")
            if name in then and name not in given and not is_same(value, default):
                say(f"{flag_name(name)} keeps its saved value {hide_secrets(then[name], name)}")
        configs.append(config)

    cfg, *others = configs
    has_own_epochs = any(hasattr(config, "epochs") for config in others)  # a flag of model.py's stays its own
    has_both = cfg.epochs and {"steps", "epochs"} <= flags.keys()
    require(has_own_epochs or not has_both, "give either --steps or --epochs, and not both")
    if has_own_epochs or "steps" in flags:
        cfg.epochs = 0
    cfg.micro_batch_size = fit_micro_batch_size(cfg, may_shrink=saved["step"] > 0)
    tracker_names(cfg.trackers)  # refuses a wrong one now
    return configs


def changed_settings(then: Record, now: Record) -> Record:
    changed = {}
    for section, settings in hide_secrets(then).items():
        for name, value in exclude(*LAUNCH_SETTINGS)(settings).items():
            if not is_same(value, now[section].get(name, value)):
                changed[flag_name(name)] = {"from": value, "to": now[section][name]}
    return changed
