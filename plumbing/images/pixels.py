"""Brings pixel values of any type to 8 bits, on one scale for a whole set."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plumbing.messages import fail

Splits = tuple[Any, Any, dict[str, Any]]  # training and validation sets of (PIL image, label), and their `info`
Limits = tuple[float, float]  # the stored values of black and of white
USUAL_LIMITS = [(0, 1), (-1, 1), (0, 255), (0, 65535)]
OVERSHOOT = 0.1  # filters make floats overshoot; up to this share of a range, they are clipped
ASK = "give the values of black and white, as in --pixel-range 0,4095"


@dataclass
class Scale:
    limits: Limits = (0, 255)
    found_in: str | None = "uint8"  # the type of the samples that showed the limits; None: the user gave them

    def to_8_bits(self, values: np.ndarray, source: Path | str) -> np.ndarray:
        low, high = self.limits
        if values.dtype == np.uint8 and (low, high) == (0, 255):
            return values
        spans_its_type = self.found_in == "uint16" and values.dtype == np.uint16
        if self.found_in and not spans_its_type:
            self.refuse_outlier(values, source)
        levels = values.astype(np.float32)  # the rest is in place, since an image may be large
        levels -= low
        levels *= 255 / (high - low)
        np.fmax(levels, 0, out=levels)  # NaN, which stands for no data, becomes black too
        np.minimum(levels, 255, out=levels)
        return levels.round(out=levels).astype(np.uint8)

    def refuse_outlier(self, values: np.ndarray, source: Path | str) -> None:
        low, high = self.limits
        least, most = extent(values)
        slack = OVERSHOOT * (high - low) if values.dtype.kind == "f" else 0
        if values.dtype.type.__name__ != self.found_in or least < low - slack or most > high + slack:
            others = f"the set seemed to be {self.found_in} from {low} to {high}"
            fail(f"{source} holds {values.dtype.name} values from {least:g} to {most:g}, but {others}; {ASK}")


def extent(values: np.ndarray) -> Limits:
    """The least and the greatest value, NaN aside."""
    return float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))


def find_scale(samples: Iterable[np.ndarray], source: Path) -> Scale:
    """The usual range that holds the samples, if they reach over halfway to its ends. 12 bits stored in 16 do not."""
    types, least, most = set(), 0.0, 0.0
    for values in samples:
        types.add(values.dtype.type.__name__)
        low, high = extent(values)
        least, most = min(least, low), max(most, high)
    if types <= {"uint8"} and most != 1:  # bytes span their type however dark they are, unless they are only 0 and 1
        return Scale()
    candidates = [(0, 65535)] if types <= {"uint8", "uint16"} else USUAL_LIMITS
    for low, high in candidates:
        if len(types) == 1 and low <= least <= low / 2 and high / 2 < most <= high:
            return Scale((low, high), types.pop())
    fail(f"{source} holds {' and '.join(sorted(types))} values from {least:g} to {most:g}, of no certain range; {ASK}")
