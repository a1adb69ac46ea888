"""--trackers examples.trackers.curves:track, after `pip install matplotlib`. Draws curves.png in the run's folder."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from log_relay import atomic_write
from log_utils import parse_record

REDRAW_SECONDS = 10


def draw(run_dir: Path) -> Figure:
    """Reads the file itself: a tracker is sent only new records, and the picture needs them all."""
    panels: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    with suppress(FileNotFoundError), (run_dir / "metrics.jsonl").open("rb") as lines:
        for record in map(parse_record, lines):
            for key, value in record.items():
                if isinstance(value, (int, float)) and key not in ("step", "time", "epoch"):
                    panels[key.removeprefix("train/").removeprefix("val/")][key][record["step"]] = value
    rows = max(1, math.ceil(len(panels) / 3))
    figure = Figure((12, 2.8 * rows), layout="constrained")
    for place, name in enumerate(sorted(panels, key=lambda name: (name != "loss", "perf/" in name)), 1):
        axes = figure.add_subplot(rows, 3, place, xlabel="step")
        curves = [axes.plot(list(points), list(points.values()), ".-")[0] for points in panels[name].values()]
        for label in axes.legend(curves, list(panels[name])).get_texts():
            label.set_parse_math(False)  # a key is text, even with dollar signs in it
    with atomic_write(run_dir / "curves.png") as file:
        figure.savefig(file, format="png")
    return figure


@contextmanager
def track(run_dir: Path, config: dict[str, Any]) -> Iterator[Callable[[dict[str, Any]], None]]:
    drawn = -math.inf

    def redraw_now_and_then(record: dict[str, Any]) -> None:
        nonlocal drawn
        if time.monotonic() - drawn > REDRAW_SECONDS:
            draw(run_dir)
            drawn = time.monotonic()

    yield redraw_now_and_then
    draw(run_dir)
