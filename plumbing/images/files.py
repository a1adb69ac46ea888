"""Decodes one image file."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from plumbing.images.pixels import Doubts, Limits, to_8_bits

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"]
PHOTO_PIXELS = 2_000_000  # a larger JPEG is decoded at a fraction of its size...
PHOTO_MARGIN = 8  # ...that leaves it this many times as wide as it will be
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: Path, size: int = 0, limits: Limits | None = None, doubts: Doubts = None) -> Image.Image:
    """Upright, in 8 bits, and at once cut to `size` if that is given: a batch of whole photos would fill the memory."""
    with Image.open(path, formats=IMAGE_FORMATS) as file:
        enough = PHOTO_MARGIN * size
        is_photo = file.width * file.height > PHOTO_PIXELS and 0 < 2 * enough <= min(file.size)
        draft = file.draft(None, (enough, enough)) if is_photo else None
        if file.format == "PNG" and "transparency" in file.info:
            mend_transparency(file, path)
        file.load()
        image = to_8_bits(file, limits, doubts)
        turn = find_turn(file)
    if draft:
        _, (_, _, width, height) = draft  # with their fractions, which the image's own size rounds up
        side = min(width, height)
        left, top = (width - side) / 2, (height - side) / 2
        image = image.resize((size, size), box=(left, top, left + side, top + side))
    if turn is not None:
        image = image.transpose(turn)
    return ImageOps.fit(image, (size, size)) if size else image.copy()  # Pillow maps some files, which keeps them open


def find_turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's exif_transpose also rewrites the other tags, and raises if one of them is odd."""
    try:
        return UPRIGHT.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except Exception:  # damaged tags do no harm to the pixels
        return None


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
