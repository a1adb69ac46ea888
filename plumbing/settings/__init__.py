"""Flags and saved settings, as dataclasses."""

from plumbing.settings.configs import make_config, restore_config
from plumbing.settings.flags import read_flags
from plumbing.settings.settling import settle_configs
from plumbing.settings.sizes import count_steps
