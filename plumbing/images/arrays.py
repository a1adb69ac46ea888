"""Images that are stored as one array: MNIST-style IDX files, and .npy files."""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from plumbing.images.files import flatten
from plumbing.images.pixels import Limits, Scale, Splits, find_scale
from plumbing.messages import fail

SAMPLED_ROWS = 256  # to find the scale; reading all of a large array would hold up every start


@dataclass
class ArrayImages:
    images: np.ndarray  # (count, height, width, channels)
    rows: range | np.ndarray
    scale: Scale
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        row = self.rows[index]
        values = np.asarray(self.images[row])  # operations on a memmap are slower
        pixels = self.scale.to_8_bits(values, f"image {row} of the array")
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        return flatten(image), 0 if self.labels is None else int(self.labels[row])


def read_idx(folder: Path, split: str, kind: str, dimensions: int) -> np.ndarray:
    matches = sorted(folder.glob(f"*{split}-{kind}?idx{dimensions}-ubyte*"))
    paths = [path for path in matches if path.is_file() and not path.name.startswith(".")]
    if not paths:
        fail(f"{folder} lacks {split}-{kind}-idx{dimensions}-ubyte(.gz); put all four IDX files there")
    try:
        content = paths[0].read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("wrong header")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        fail(f"{paths[0]} is truncated or damaged ({error}); fetch it again")


def read_idx_folder(folder: Path, size: int) -> Splits:
    splits, classes = [], 0
    for split in ("train", "t10k"):
        images, labels = read_idx(folder, split, "images", 3), read_idx(folder, split, "labels", 1)
        if len(images) != len(labels):
            fail(f"{folder} has {len(images)} {split} images but {len(labels)} labels; fetch both again")
        splits.append(ArrayImages(images[..., None], range(len(images)), Scale(), labels))
        classes = max(classes, int(labels.max(initial=0)) + 1)
    info = {"classes": [str(n) for n in range(classes)], "channels": 1, "image_size": size or min(images.shape[1:])}
    return splits[0], splits[1], info


def read_npy(path: Path, size: int, val_fraction: float, limits: Limits | None) -> Splits:
    try:
        images: np.ndarray = np.lib.format.open_memmap(path, mode="r")  # never unpickles
    except (OSError, ValueError) as error:
        fail(f"{path} is not a whole .npy array of numbers ({error}); if it is an archive, unpack it first")
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] > 4:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] > 4 or not images.size or images.dtype.kind not in "buif":
        fail(f"{path} must hold numbers shaped (N, H, W), (N, H, W, C) or (N, C, H, W), with C up to 4")
    samples = images[:: math.ceil(len(images) / SAMPLED_ROWS)]
    scale = Scale(limits, found_in=None) if limits else find_scale([samples], path)
    rows = np.random.RandomState(0).permutation(len(images))
    held_out = int(len(images) * val_fraction)
    _, height, width, channels = images.shape
    info = {"classes": ["."], "channels": 1 if channels < 3 else 3, "image_size": size or min(height, width)}
    return ArrayImages(images, rows[held_out:], scale), ArrayImages(images, rows[:held_out], scale), info
