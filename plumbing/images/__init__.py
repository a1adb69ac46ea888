"""Reads what the shipped data.py gets as --data. A fork with data of its own may delete this folder."""

from pathlib import Path

from plumbing.images.arrays import read_idx_folder, read_npy
from plumbing.images.downloads import download
from plumbing.images.folders import read_image_folder
from plumbing.images.pixels import Limits, Splits
from plumbing.messages import fail


def read(source: str, size: int, val_fraction: float, limits: Limits | None) -> Splits:
    if not 0 <= val_fraction < 1:
        fail("--val-fraction must be at least 0 and below 1")
    if limits and (len(limits) != 2 or limits[0] >= limits[1]):
        fail("--pixel-range must be two rising numbers, such as 0,4095")
    path = download(source) if source.startswith(("http://", "https://")) else Path(source).expanduser()
    if path.is_file():
        return read_npy(path, size, val_fraction, limits)
    if not path.is_dir():
        fail(f"--data {path} does not exist; check the path")
    if any(path.glob("*idx?-ubyte*")):
        return read_idx_folder(path, size)
    return read_image_folder(path, size or 32, val_fraction, limits)
