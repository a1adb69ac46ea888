"""Decodes one image file."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from plumbing.images.pixels import Limits, Scale
from plumbing.messages import fail

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"]
DEEP_MODES = ("I", "F")  # how Pillow's modes for grey of over 8 bits begin
PHOTO_PIXELS = 2_000_000  # a larger JPEG is decoded at a fraction of its size...
PHOTO_MARGIN = 8  # ...that leaves it this many times as wide as it will be
SAMPLE_FORMAT, UNSIGNED = 339, 1  # a TIFF tag, and a value of it
PHOTOMETRIC, WHITE_IS_ZERO = 262, 0  # likewise


def read_image(path: Path, size: int, scale: Scale) -> Image.Image:
    """Upright, in 8 bits, and at once cut to `size`: a batch of whole photos would fill the memory."""
    with Image.open(path, formats=IMAGE_FORMATS) as file:
        if file.format == "PNG" and "transparency" in file.info:
            mend_transparency(file, path)
        image = decode(file, size)
        with suppress(Exception):  # an odd tag makes it raise, but only after it has turned the pixels
            ImageOps.exif_transpose(image, in_place=True)
        image = deep_to_grey(image, scale, path) if image.mode.startswith(DEEP_MODES) else flatten(image)
        return ImageOps.fit(image, (size, size))


def decode(file: ImageFile.ImageFile, size: int) -> Image.Image:
    enough = PHOTO_MARGIN * size
    is_photo = file.width * file.height > PHOTO_PIXELS and 2 * enough <= min(file.size)
    draft = file.draft(None, (enough, enough)) if is_photo else None
    file.load()
    if not draft:
        return file
    _, (_, _, width, height) = draft  # with their fractions, which the image's own size rounds up
    side = min(width, height)
    left, top = (width - side) / 2, (height - side) / 2
    return flatten(file).resize((size, size), box=(left, top, left + side, top + side))


def flatten(image: Image.Image) -> Image.Image:
    """Grey or RGB. Pillow's own conversion would show what lies under transparency."""
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def deep_to_grey(image: Image.Image, scale: Scale, path: Path) -> Image.Image:
    values = deep_values(image)
    levels = scale.to_8_bits(values, path)
    if getattr(image, "tag_v2", {}).get(PHOTOMETRIC) == WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def deep_values(image: Image.Image) -> np.ndarray:
    tags = getattr(image, "tag_v2", {})
    if image.mode == "I" and tags and tags.get(SAMPLE_FORMAT, (UNSIGNED,))[0] == UNSIGNED:
        return np.asarray(image).view(np.uint32)  # Pillow has only signed ones
    return np.asarray(image)


def deep_samples(paths: Iterable[Path]) -> Iterator[np.ndarray]:
    """The values of those files that are deep. Of the others, only the header is read."""
    for path in paths:
        with suppress(Exception), Image.open(path, formats=IMAGE_FORMATS) as file:  # a broken one is named when used
            if file.mode.startswith(DEEP_MODES):
                yield deep_values(file)


def refuse_narrow_colour(paths: Iterable[Path], limits: Limits | None) -> None:
    """Pillow keeps only the high byte of 16-bit colour, which would leave 12 bits in 16 a few dark levels."""
    brightest = {}
    for path in paths:
        with suppress(Exception), Image.open(path, formats=IMAGE_FORMATS) as file:
            if file.mode.startswith("RGB") and ";16" in str(file.tile[0].args):
                brightest[path] = np.asarray(file)[..., :3].max()
    if brightest and limits != (0, 65535) and (limits or max(brightest.values()) < 128):
        fix = "scale such files to all 16 bits or to 8, or pass --pixel-range 0,65535 if they are only dark"
        fail(f"{min(brightest)} has 16-bit colour, which can be read only from 0 to 65535; {fix}")


def mend_transparency(png: ImageFile.ImageFile, path: Path) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour as it was stored."""
    colour, layout = png.info["transparency"], png.tile[0].args
    if layout in ("L;2", "L;4"):
        white = 3 if layout == "L;2" else 15
        if colour <= white:
            png.info["transparency"] = colour * 255 // white
    elif layout == "RGB;16B":
        with Image.open(path, formats=["PNG"]) as low_bytes:
            low_bytes.tile = [low_bytes.tile[0]._replace(args="RGB;16L")]  # the other half of each value
            values = np.asarray(png).astype(np.uint16) * 256 + np.asarray(low_bytes)
        png.putalpha(Image.fromarray((values != colour).any(axis=-1)))
