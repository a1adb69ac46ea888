"""Feeds a run's metrics.jsonl to trackers, from processes of their own. It needs log_utils.py, and no torch."""

from log_relay.background import background_relays
from log_relay.files import atomic_write
from log_relay.jobs import Job, read_job
from log_relay.to_tensorboard import tensorboard_tracker
from log_relay.to_wandb import wandb_tracker
from log_relay.trackers import parse_trackers
