"""Sets runs side by side, the best first. It reads only their folders, and needs no torch.

python -m log_relay.compare runs/* --plot sweep.png
"""

import argparse
import importlib.util
import json
import math
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from log_relay.plots import draw
from log_relay.runs import Curve, Run, matches, read_run
from log_utils import METRICS_FILE, printable, warn

IN_TABLE = ["val/loss"]
IN_PLOT = ["val/*", "train/*"]
HIGHEST_IS_BEST = ["*accuracy", "*acc", "*f1", "*auroc", "*auc", "*precision", "*recall", "*reward", "*_per_second"]
MOST_READERS = 8  # processes; a login node is shared


def main() -> None:
    args = read_arguments()
    table_globs = args.key or IN_TABLE
    plot_globs = (args.key or IN_PLOT) if args.plot else []
    runs = read_runs(args.runs, table_globs + plot_globs)
    for glob in table_globs:
        if not keys_of(runs, [glob]):
            others = ", ".join(sorted({key for run in runs for key in run.last_record} - {"step", "time", "sample"}))
            warn(f"no run has a number for {glob}; --key picks another, such as: {others}")

    highest = args.highest or HIGHEST_IS_BEST
    columns = [Column(key, matches(key, highest)) for key in keys_of(runs, table_globs)]
    if columns:
        runs.sort(key=columns[0].rank)
    flags = differing_flags(runs)
    print(table(runs, flags, columns), flush=True)
    if args.plot:
        plot(runs, flags, keys_of(runs, plot_globs), highest, args.plot)


def read_arguments() -> argparse.Namespace:
    summary = "Sets runs side by side, the best first."
    parser = argparse.ArgumentParser("python -m log_relay.compare", description=summary, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    meaning = f"metrics to show, of which the first ranks; repeatable (default: {IN_TABLE}, and {IN_PLOT} in a plot)"
    parser.add_argument("--key", action="append", metavar="GLOB", help=meaning)
    meaning = f"metrics whose highest value is the best; repeatable (default: {HIGHEST_IS_BEST})"
    parser.add_argument("--highest", action="append", metavar="GLOB", help=meaning)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves into this .png, .svg or .pdf")
    args = parser.parse_intermixed_args()
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        fail(f"--plot {args.plot} must end in .png, .svg or .pdf")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        fail("--plot needs matplotlib; pip install matplotlib")
    return args


def read_runs(folders: list[Path], globs: list[str]) -> list[Run]:
    with ProcessPoolExecutor(min(len(folders), os.cpu_count() or 1, MOST_READERS)) as pool:
        readings = {folder: pool.submit(read_run, folder, globs) for folder in folders}
    runs = []
    for folder, reading in readings.items():
        try:
            run = reading.result()
        except OSError as error:
            warn(f"passed over {folder}: not a run, or no record yet ({METRICS_FILE}: {error.strerror})")
            continue
        if run.last_record:
            runs.append(run)
        else:
            warn(f"passed over {folder}: no record yet")
    if not runs:
        fail(f"no run to compare; name folders that have a {METRICS_FILE}, as in runs/*")
    return runs


def keys_of(runs: list[Run], globs: list[str]) -> list[str]:
    """In the order of the globs, and within one the losses first."""
    known = {key for run in runs for key in run.curves}
    ordered = sorted(known, key=lambda key: (key != "val/loss", not key.endswith("loss"), key))
    return list(dict.fromkeys(key for glob in globs for key in ordered if matches(key, [glob])))


def differing_flags(runs: list[Run]) -> list[str]:
    """A flag that a run lacks, as one of an earlier release may, is no difference."""
    names = dict.fromkeys(name for run in runs for name in run.flags if name != "out_dir")
    values = {name: [run.flags[name] for run in runs if name in run.flags] for name in names}
    return [name for name, each in values.items() if each.count(each[0]) < len(each)]


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_text(value: Any) -> str:
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {printable(message)}")


# The table


class Column:
    """A metric's best and last values."""

    def __init__(self, key: str, highest_is_best: bool) -> None:
        self.key = key
        self.highest_is_best = highest_is_best
        self.headings = [f"{'highest' if highest_is_best else 'lowest'} {key}", f"last {key}"]

    def rank(self, run: Run) -> float:
        curve = run.curves.get(self.key, Curve())
        return -curve.highest if self.highest_is_best else curve.lowest

    def cells(self, run: Run) -> list[str]:
        if self.key not in run.curves:
            return ["-", "-"]
        curve = run.curves[self.key]
        best = curve.highest if self.highest_is_best else curve.lowest
        return [f"{value:.5g}" for value in (best if curve.has_numbers() else math.nan, curve.last)]


def table(runs: list[Run], flags: list[str], columns: list[Column]) -> str:
    rows = [["run", *map(as_flag, flags), "step", *(heading for column in columns for heading in column.headings)]]
    for run in runs:
        settings = [as_text(run.flags[name]) if name in run.flags else "-" for name in flags]
        results = [cell for column in columns for cell in column.cells(run)]
        rows.append([run.name, *settings, str(run.last_record["step"]), *results])
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


# The picture


def plot(runs: list[Run], flags: list[str], keys: list[str], highest: list[str], path: Path) -> None:
    if not keys:
        fail("there is nothing to draw; --key picks the metrics")
    settings = [" ".join(f"{as_flag(n)} {as_text(run.flags[n])}" for n in flags if n in run.flags) for run in runs]
    labelled = {}
    for run, text in zip(runs, settings, strict=True):
        tells_it_apart = text and settings.count(text) == 1
        labelled[text if tells_it_apart else f"{run.name} {text}".strip()] = run
    panels = {key: {label: run.curves[key] for label, run in labelled.items() if key in run.curves} for key in keys}
    try:
        draw(panels, list(labelled), path, may_diverge=[key for key in keys if not matches(key, highest)])
    except OSError as error:
        fail(f"cannot write {path} ({error.strerror}); give --plot another file")


if __name__ == "__main__":
    main()
