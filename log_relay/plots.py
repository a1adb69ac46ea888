"""Draws curves in panels, with matplotlib."""

import math
import textwrap
from collections.abc import Collection
from pathlib import Path
from statistics import median_low
from typing import Any

from log_relay.files import atomic_write
from log_relay.runs import Curve
from log_utils import printable

OFF_SCALE = 5  # a curve that reaches this many times as far as the median one may leave its panel
Panels = dict[str, dict[str, Curve]]  # by title, and then by label


def draw(panels: Panels, labels: list[str], path: Path, may_diverge: Collection[str] = ()) -> Any:
    """Saves and returns a figure. A label has one look in all panels, and the first lies on top."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    looks: dict[str, dict[str, Any]] = {}
    for place, label in enumerate(labels):
        dashes = ["solid", "dashed", "dotted", "dashdot"][place // 10 % 4]  # there are ten colours
        looks[label] = {"color": f"C{place % 10}", "linestyle": dashes, "linewidth": 1.3, "zorder": 3 - place / 1000}

    columns = 2 if len(panels) == 4 else min(len(panels), 3) or 1
    rows = math.ceil(len(panels) / columns) or 1
    figure = Figure((4.6 * columns, 3.4 * rows), layout="constrained")
    for place, (title, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step", sharex=figure.axes[0] if figure.axes else None)
        axes.locator_params(axis="x", nbins=5, integer=True)
        axes.grid(alpha=0.25)
        for label, curve in curves.items():
            draw_curve(axes, curve, looks[label])
        off_scale = zoom_in(axes, list(curves.values())) if title in may_diverge else 0
        axes.set_title(wrapped(f"{title} ({off_scale} off scale)" if off_scale else title, 45), parse_math=False)

    # Beside the panels and not among them, so that long labels make the picture larger and not the panels smaller.
    handles = [Line2D([], [], **look) for look in looks.values()]
    texts = [wrapped(label, 70) for label in labels]
    legend = figure.legend(handles, texts, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)  # a dollar sign is text
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), bbox_inches="tight")
    return figure


def draw_curve(axes: Any, curve: Curve, look: dict[str, Any]) -> None:
    """A cross marks where a curve stopped being finite."""
    points = curve.points()
    finite = [point for point in points if not math.isnan(point[1])]
    axes.plot(*zip(*points, strict=True), marker="." if len(finite) < 20 else "", **look)
    if finite and math.isnan(curve.last):
        axes.plot(*finite[-1], marker="x", markersize=9, **look)


def zoom_in(axes: Any, curves: list[Curve]) -> int:
    """Keeps a curve that has diverged from flattening the others. Returns how many curves leave it."""
    drawn = [[value for _, value in curve.points() if not math.isnan(value)] for curve in curves if curve.has_numbers()]
    reaches = [max(map(abs, values)) for values in drawn]
    usual = median_low(reaches) if reaches else 0
    off_scale = sum(reach > OFF_SCALE * usual for reach in reaches) if usual else 0
    if off_scale:
        limit = max(reach for reach in reaches if reach <= OFF_SCALE * usual)
        in_view = [value for values in drawn for value in values if abs(value) <= limit]
        margin = (max(in_view) - min(in_view) or limit) / 20
        axes.set_ylim(min(in_view) - margin, max(in_view) + margin)
    return off_scale


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=4, break_on_hyphens=False)
