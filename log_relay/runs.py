"""Reads a run's flags and curves from its folder, in memory that does not grow with the log."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from log_relay.files import read_json
from log_utils import METRICS_FILE, Record, hide_secrets, parse_record

MOST_POINTS = 1000  # of a curve; about what a panel can show
LARGEST = 1e300  # a number beyond this counts as not finite, since sums and axes would overflow
Point = tuple[float, float]  # a step and a value


@dataclass(slots=True)
class Curve:
    """One metric of one run. `lowest`, `highest` and `last` are exact; a point is the mean of `stride` records."""

    lowest: float = math.inf
    highest: float = -math.inf
    last: float = math.nan
    stride: int = 1
    means: list[Point] = field(default_factory=list)
    waiting: list[Point] = field(default_factory=list)

    def add(self, step: int, value: float) -> None:
        self.last = value
        if value < self.lowest:
            self.lowest = value
        if value > self.highest:
            self.highest = value
        self.waiting.append((step, value))
        if len(self.waiting) == self.stride:
            self.means.append(mean_point(self.waiting))
            self.waiting = []
            if len(self.means) == MOST_POINTS:
                self.means = [mean_point(self.means[n : n + 2]) for n in range(0, MOST_POINTS, 2)]
                self.stride *= 2

    def points(self) -> list[Point]:
        return [*self.means, mean_point(self.waiting)] if self.waiting else self.means

    def has_numbers(self) -> bool:
        return math.isfinite(self.lowest)


def mean_point(points: list[Point]) -> Point:
    """Of the finite values: fp16 overflows now and then, which must not blank a whole stretch."""
    finite = [point for point in points if not math.isnan(point[1])]
    steps, values = zip(*(finite or points), strict=True)
    return sum(steps) / len(steps), sum(values) / len(values)


@dataclass
class Run:
    name: str
    flags: Record
    last_record: Record  # empty if there is none yet
    curves: dict[str, Curve]


def read_run(folder: Path, globs: Sequence[str]) -> Run:
    """Keeps the numbers whose keys match. It takes no lock and writes nothing, so the run may still be going."""

    @cache
    def is_wanted(key: str) -> bool:
        return key not in ("step", "time") and matches(key, globs)

    may_have_key = re.compile("|".join(map(plain_part, globs)).encode()).search  # far faster than parsing a line
    last_record: Record = {}
    curves: dict[str, Curve] = {}
    with (folder / METRICS_FILE).open("rb") as file:
        while lines := file.readlines(2**18):
            last_record = next(filter(None, map(parse_record, reversed(lines))), last_record)
            for record in map(parse_record, filter(may_have_key, lines)):
                for key in filter(is_wanted, record):
                    value = math.nan if record[key] is None else record[key]
                    if type(value) in (int, float):
                        if key not in curves:
                            curves[key] = Curve()
                        curves[key].add(record["step"], value if abs(value) < LARGEST else math.nan)
    return Run(str(folder), flags_of(read_json(folder / "config.json")), last_record, curves)


def matches(key: str, globs: Sequence[str]) -> bool:
    return any(key == glob or fnmatchcase(key, glob) for glob in globs)


def plain_part(glob: str) -> str:
    """The longest text that is in each matching key, and that JSON writes as it is."""
    before_brackets = glob.partition("[")[0]
    return max(re.findall(r"[\w/]+", before_brackets, re.ASCII), key=len, default="")


def flags_of(config: object) -> Record:
    """The settings of all sections of a config.json, by name. Early releases saved secrets, so they are hidden here."""
    sections = hide_secrets(config).values() if isinstance(config, dict) else []
    return {name: value for section in sections if isinstance(section, dict) for name, value in section.items()}
