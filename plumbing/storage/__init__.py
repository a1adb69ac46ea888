"""The run's folder and its checkpoints."""

from plumbing.storage.folder import RunFolder
from plumbing.storage.header import describe_run
from plumbing.storage.own_loop import resume
from plumbing.storage.start import find_start
from plumbing.storage.state import Values, restore_for_scoring
