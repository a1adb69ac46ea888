"""The examples: labelled square images, drawn on the fly or read from --data.

A fork replaces this file. train.py uses DataConfig, build_datasets and build_collate.
Augment with torch, random or numpy in __getitem__: train.py seeds all three.
"""

import math
import mmap
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageOps

SHAPES = ["circle", "square", "triangle", "cross", "ring"]
COLOURS = [ImageColor.getrgb(f"hsv({hue}, 75%, 100%)") for hue in range(360)]
CANVAS = 96  # shapes are drawn at this side, then scaled
MOST_CACHED_BYTES = 2**28


@dataclass
class DataConfig:
    data: str = ""  # a folder of images or IDX files, a .npy file, or a URL of one or of an archive; empty: shapes
    image_size: int = 0  # images are scaled and cropped to this side; 0: an array's own, or 32 for image files
    val_fraction: float = 0.1  # share held out for validation, when the data has no split of its own
    pixel_range: tuple[float, float] | None = None  # black and white, as 0,4095, in .npy files and deep grey images


def build_datasets(config: DataConfig) -> tuple[Any, Any, dict[str, Any]]:
    """The training set, the validation set, and the `info` that build_collate and build_model get."""
    if config.image_size < 0:
        raise SystemExit("error: --image-size must be at least 0")
    if config.data:
        try:
            from plumbing.images import read
        except ModuleNotFoundError as error:
            raise SystemExit(
                f"error: --data needs the image readers ({error}); copy plumbing/images/ here too"
            ) from None
        return read(config.data, config.image_size, config.val_fraction, config.pixel_range)
    size = config.image_size or 24
    info = {"classes": SHAPES, "channels": 3, "image_size": size}
    return Shapes(range(50_000), size), Shapes(range(50_000, 50_500), size), info


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[Any]], dict[str, torch.Tensor]]:
    """Batches are {"image": floats from -1 to 1, as (batch, channels, side, side), "label": class numbers}."""
    size = info["image_size"]
    mode = "L" if info["channels"] == 1 else "RGB"

    def to_bytes(image: Image.Image) -> bytes:
        image = fit(image, size)
        return (image if image.mode == mode else image.convert(mode)).tobytes()

    def collate(items: list[tuple[Image.Image, int]]) -> dict[str, torch.Tensor]:
        content = bytearray().join(to_bytes(image) for image, _ in items)
        pixels = torch.frombuffer(content, dtype=torch.uint8).view(len(items), size, size, -1)
        images = pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        return {"image": images, "label": torch.tensor([label for _, label in items])}

    return collate


@dataclass
class Shapes:
    numbers: range
    size: int = CANVAS

    def __post_init__(self) -> None:
        # Drawing and scaling take longer than a fast GPU's step, so each shape is made once for all workers.
        cached = min(len(self), MOST_CACHED_BYTES // (3 * self.size**2))
        self.pixels = shared_zeros(cached, self.size, self.size, 3)
        self.is_drawn = shared_zeros(cached)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        number = self.numbers[index]
        has_place = 0 <= index < len(self.pixels)
        if has_place and self.is_drawn[index]:
            image = Image.frombytes("RGB", (self.size, self.size), self.pixels[index].data)
        else:
            image = fit(draw_shape(number), self.size)
            if has_place:
                self.pixels[index].data.cast("B")[:] = image.tobytes()
                self.is_drawn[index] = True
        return image, number % len(SHAPES)


def draw_shape(number: int) -> Image.Image:
    rng = random.Random(number)
    x, y, r = rng.randint(42, 54), rng.randint(42, 54), rng.randint(26, 38)
    colour = COLOURS[rng.randrange(360)]
    image = Image.new("RGB", (CANVAS, CANVAS))
    draw = ImageDraw.Draw(image)
    match SHAPES[number % len(SHAPES)]:
        case "circle":
            draw.circle((x, y), r, colour)
        case "square":
            draw.rectangle((x - r, y - r, x + r, y + r), colour)
        case "triangle":
            draw.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], colour)
        case "cross":
            draw.line((x - r, y, x + r, y), colour, width=r // 2)
            draw.line((x, y - r, x, y + r), colour, width=r // 2)
        case "ring":
            draw.circle((x, y), r, outline=colour, width=r // 3)
    return image


def fit(image: Image.Image, size: int) -> Image.Image:
    return image if image.size == (size, size) else ImageOps.fit(image, (size, size))


def shared_zeros(*shape: int) -> np.ndarray:
    count = math.prod(shape)
    return np.frombuffer(mmap.mmap(-1, count or 1), np.uint8, count).reshape(shape)  # forked workers share it
