"""Feeds a run's metrics.jsonl to trackers, from processes of their own. It needs log_utils.py, and no torch."""

from log_relay.background import background_relays
from log_relay.command import main
from log_relay.files import CONFIG_FILE, JOB_FILE, LOCK_FILE, atomic_write, rewind_metrics, sync_to_disk, try_lock
from log_relay.jobs import KILLED, SILENCE_SECONDS, Job, read_job
from log_relay.relay import EXIT_WAIT_SECONDS
from log_relay.to_tensorboard import tensorboard_tracker
from log_relay.to_wandb import WANDB_UPLOAD_SECONDS, wandb_tracker
from log_relay.trackers import BUILT_IN_TRACKERS, Tracker, TrackerNotFoundError, load_tracker, parse_trackers

FIRST_PORTION = 32  # a released name, which nothing reads
