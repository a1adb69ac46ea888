"""Processes, signals, the console and trackers."""

from plumbing.job.processes import join_processes, pick_device
from plumbing.job.progress import Meter, shorten, show, with_progress_bar
from plumbing.job.stopping import Stop
