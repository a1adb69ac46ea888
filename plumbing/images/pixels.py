"""Brings pixel values of any type and depth to 8 bits, and warns where their range is a guess."""

import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image

Splits = tuple[Any, Any, dict[str, Any]]  # two sequences of (PIL image, label), and what is known of them
Limits = tuple[float, float]  # the stored values of black and of white
Doubts = set[Limits] | None  # the ranges that a dataset has already warned of

FULL_16_BITS = (0, 65535)
FLOAT_RANGES: list[Limits] = [(0, 1), (-1, 1), (0, 255), FULL_16_BITS]
INTEGER_RANGES: list[Limits] = [(0, 255), FULL_16_BITS, (-(2**15), 2**15 - 1)]
SAMPLE_FORMAT, UNSIGNED, WHITE_IS_ZERO = 339, 1, 0  # a TIFF tag, and values of tags


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)  # from any rank or worker, since each reads other images


def scale(values: np.ndarray, limits: Limits) -> np.ndarray:
    low, high = limits
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    levels = values.astype(np.float32)  # the rest is in place, since an image may be large
    levels -= low
    levels *= 255 / (high - low)
    np.fmax(levels, 0, out=levels)  # NaN, which stands for no data, becomes black too
    np.minimum(levels, 255, out=levels)
    return levels.round(out=levels).astype(np.uint8)


def holds(limits: Limits, least: float, most: float) -> bool:
    low, high = limits
    slack = 0.1 * (high - low) if isinstance(most, float) else 0  # filters make floats overshoot
    return low - slack <= least and most <= high + slack


def doubt(source: str, least: float, most: float, limits: Limits, doubts: Doubts = None) -> None:
    doubts = set() if doubts is None else doubts
    if limits not in doubts:
        doubts.add(limits)
        guess = f"which are read with {limits[0]} as black and {limits[1]} as white"
        warn(f"{source} has values from {least:g} to {most:g}, {guess}; give --pixel-range to settle it")


def find_limits(image: Image.Image, values: np.ndarray, doubts: Doubts = None) -> Limits:
    """Only unsigned values of up to 16 bits have a range that the file states.

    For the others, the first range that fits is taken, image by image: a dark one may get a smaller range.
    """
    least = np.min(values, where=np.isfinite(values), initial=0).item()
    most = np.max(values, where=np.isfinite(values), initial=0).item()
    if image.mode == "F":
        ranges = FLOAT_RANGES
        is_plain = holds((0, 1), least, most)
    elif image.mode == "I" and image.format == "TIFF":
        ranges = [*INTEGER_RANGES, (0, np.iinfo(values.dtype).max)]
        is_plain = False
    else:
        (bits,) = tiff_tags(image).get(ExifTags.Base.BitsPerSample, (16,))
        ranges = [(0, 2**bits - 1)]
        is_plain = most == 0 or most >= 2**bits / 16  # cameras put 8 to 12 bits in files of 16
    for limits in ranges:
        if holds(limits, least, most):
            if not is_plain:
                doubt(getattr(image, "filename", "an image"), least, most, limits, doubts)
            return limits
    raise ValueError(f"its values go from {least:g} to {most:g}, which needs --pixel-range")


def tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def to_8_bits(image: Image.Image, limits: Limits | None = None, doubts: Doubts = None) -> Image.Image:
    """Grey or RGB. Pillow's own conversion would clip deep values and show what lies under transparency."""
    if image.mode.startswith(("I", "F")):
        values, tags = np.asarray(image), tiff_tags(image)
        if image.mode == "I" and tags and tags.get(SAMPLE_FORMAT, (UNSIGNED,))[0] == UNSIGNED:
            values = values.view(np.uint32)  # Pillow has only signed ones
        levels = scale(values, limits or find_limits(image, values, doubts))
        if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
            levels = 255 - levels
        if "transparency" in image.info:
            levels[values == image.info["transparency"]] = 255
        return Image.fromarray(levels)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
