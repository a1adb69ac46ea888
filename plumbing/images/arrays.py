"""Images that are stored as one array: MNIST-style IDX files, and .npy files."""

import gzip
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from plumbing.images.pixels import FULL_16_BITS, Limits, Splits, doubt, holds, scale, to_8_bits
from plumbing.job.console import fail


@dataclass
class ArrayImages:
    images: np.ndarray  # (count, height, width, channels)
    rows: Sequence[int] | np.ndarray
    labels: np.ndarray | None = None
    limits: Limits = (0, 255)
    is_guess: bool = False  # the limits come from a few of the images
    doubts: set[Limits] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        row = self.rows[index]
        values = self.images[row]
        if self.is_guess:
            least, most = float(values.min()), float(values.max())
            if not holds(self.limits, least, most):
                doubt(f"image {row} of the array", least, most, self.limits, self.doubts)
        pixels = scale(values, self.limits)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        return to_8_bits(image), 0 if self.labels is None else int(self.labels[row])


def read_idx(folder: Path, split: str, kind: str, dimensions: int) -> np.ndarray:
    paths = [path for path in sorted(folder.glob(f"*{split}-{kind}?idx{dimensions}-ubyte*")) if path.is_file()]
    if not (paths := [path for path in paths if not path.name.startswith(".")]):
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


def read_idx_folder(folder: Path) -> Splits:
    splits, classes, checksum = [], 0, 0
    for split in ("train", "t10k"):
        images, labels = read_idx(folder, split, "images", 3), read_idx(folder, split, "labels", 1)
        if len(images) != len(labels):
            fail(f"{folder} has {len(images)} {split} images but {len(labels)} labels; fetch both again")
        splits.append(ArrayImages(images[..., None], range(len(images)), labels))
        classes = max(classes, int(labels.max(initial=0)) + 1)
        checksum = zlib.crc32(labels.tobytes() + images.tobytes(), checksum)
    info = {"classes": [str(n) for n in range(classes)], "channels": 1, "image_size": min(images.shape[1:])}
    return splits[0], splits[1], info | {"fingerprint": f"{checksum:08x}"}


def read_npy(path: Path, val_fraction: float, limits: Limits | None = None) -> Splits:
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
    probe = images[:: math.ceil(len(images) / 256)]
    has_full_range = images.dtype in (np.uint8, np.uint16)
    is_guess = not limits and not has_full_range
    if not limits:
        least, most = probe.min(), probe.max()
        ranges = [(0, np.iinfo(images.dtype).max)] if has_full_range else [(0, 1), (-1, 1), (0, 255)]
        fitting = [(low, high) for low, high in ranges if low <= least and most <= high]
        if not fitting:
            fail(f"{path} has values from {least} to {most}; scale them to 0..1 or 0..255, or give --pixel-range")
        limits = fitting[0]
        if limits == FULL_16_BITS and 0 < most < 2**12:
            doubt(str(path), least, most, limits)
    rows = np.random.RandomState(0).permutation(len(images))
    held_out = int(len(images) * val_fraction)
    train, val = (ArrayImages(images, part, None, limits, is_guess) for part in (rows[held_out:], rows[:held_out]))
    info = {"classes": ["."], "channels": 1 if images.shape[3] < 3 else 3, "image_size": min(images.shape[1:3])}
    return train, val, info | {"fingerprint": f"{zlib.crc32(probe.tobytes()):08x}"}
