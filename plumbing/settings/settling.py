"""Settles this job's flags with the settings of the checkpoint that it goes on from."""

import re
from typing import Any

from log_utils import Record, exclude, hide_secrets
from plumbing.job.trackers import tracker_names
from plumbing.messages import require, say
from plumbing.records import is_same, plain
from plumbing.settings.configs import make_config, require_secrets
from plumbing.settings.flags import defaults_of, flag_name
from plumbing.settings.sizes import fit_micro_batch_size

# These belong to the machine or the occasion, so a resume does not take them from the checkpoint.
LAUNCH_SETTINGS = ("out_dir", "eval_only", "accept_new_data", "device", "workers", "timeout")


def settle_configs(sections: dict[str, Any], flags: dict[str, str], saved: Record) -> list[Any]:
    """Each section's settings, with the loop's first."""
    configs = []
    for section, cls in sections.items():
        require_secrets(cls, flags, saved)
        then = exclude(*LAUNCH_SETTINGS)(saved["config"].get(section, {}))
        if "trackers" in then:
            # A run's folder may be a stranger's, so only this job's own flag may name a module to import.
            then["trackers"] = ",".join(re.findall(r"(?:^|,)\s*(\w+)\s*(?=,|$)", then["trackers"])) or "none"
        configs.append(settle(cls, flags, then))

    cfg = configs[0]
    has_both = cfg.epochs and {"steps", "epochs"} <= flags.keys()
    require(not has_both, "give either --steps or --epochs, and not both")
    if "steps" in flags:
        cfg.epochs = 0
    cfg.micro_batch_size = fit_micro_batch_size(cfg, may_shrink=saved["step"] > 0)
    tracker_names(cfg.trackers)  # refuses a wrong one now
    return configs


def settle(cls: Any, flags: dict[str, str], then: Record) -> Any:
    """Says which of the saved settings stay although no flag gives them."""
    given = {*flags, "steps", "epochs"} if flags.keys() & {"steps", "epochs"} else set(flags)  # either sets both
    config = make_config(cls, flags, then)
    resumed = make_config(cls, {}, plain(config))
    for name, default in defaults_of(cls).items():
        value = getattr(config, name)
        is_lasting = repr(value) == repr(getattr(resumed, name)) or value == getattr(resumed, name)
        require(is_lasting, f"a resume would read {flag_name(name)} as another value; give the field a plain type")
        if name in then and name not in given and not is_same(value, default):
            say(f"{flag_name(name)} keeps its saved value {hide_secrets(then[name], name)}")
    return config


def changed_settings(then: Record, now: Record) -> Record:
    changed = {}
    for section, settings in hide_secrets(then).items():
        for name, value in exclude(*LAUNCH_SETTINGS)(settings).items():
            if not is_same(value, now.get(section, {}).get(name, value)):
                changed[flag_name(name)] = {"from": value, "to": now[section][name]}
    return changed
