"""Opens the trackers that --trackers names."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from log_utils import Record, Sink, wandb_sink
from plumbing.job.stopping import Stop
from plumbing.messages import require
from plumbing.ranks import RANK

try:
    from log_relay import background_relays, parse_trackers
except ImportError:  # a fork may delete that folder
    HAS_RELAY = False
else:
    HAS_RELAY = True


def tracker_names(text: str) -> list[str]:
    if HAS_RELAY:
        return parse_trackers(text)
    require(text in ("", "none", "wandb"), f"--trackers {text} needs the folder log_relay/; copy it here, or use wandb")
    return ["wandb"] if text == "wandb" else []


@contextmanager
def open_trackers(
    trackers: str, run_dir: Path, config: Record, command: list[str], will_train: bool, stop: Stop
) -> Iterator[list[Sink]]:
    """Yields sinks. With log_relay/ there are none: other processes follow metrics.jsonl, and cannot cost the run."""
    names = tracker_names(trackers) if RANK == 0 else []
    if HAS_RELAY:
        with background_relays(run_dir, names, will_train, command) as job:
            yield []
            job.exit_code = stop.exit_code
    else:
        with wandb_sink(run_dir, config, lambda: stop.exit_code) if names else nullcontext() as sink:
            yield [sink] if sink else []
