"""--trackers examples.trackers.curves:track, after `pip install matplotlib`. Draws curves.png in the run's folder."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib  # noqa: F401  # so that a run without it is refused at its start

from log_relay.plots import Panels, draw
from log_relay.runs import read_run
from log_utils import METRICS_FILE

REDRAW_SECONDS = 10


def draw_run(run_dir: Path) -> Any:
    """Reads the file itself: a tracker is sent only new records, and the picture needs them all."""
    curves = read_run(run_dir, ["*"]).curves if (run_dir / METRICS_FILE).exists() else {}
    panels: Panels = defaultdict(dict)
    for key in sorted(curves, key=lambda key: (not key.endswith("loss"), key.startswith("perf/"))):
        if key != "epoch" and curves[key].has_numbers():
            split = "val" if key.startswith("val/") else "train"
            panels[key.removeprefix(f"{split}/")][split] = curves[key]
    return draw(panels, ["val", "train"], run_dir / "curves.png")


@contextmanager
def track(run_dir: Path, config: dict[str, Any]) -> Iterator[Callable[[dict[str, Any]], None]]:
    drawn = -math.inf

    def redraw_now_and_then(record: dict[str, Any]) -> None:
        nonlocal drawn
        if time.monotonic() - drawn > REDRAW_SECONDS:
            draw_run(run_dir)
            drawn = time.monotonic()

    yield redraw_now_and_then
    draw_run(run_dir)
