"""Reads what the shipped data.py gets as --data. A fork with data of its own may delete this folder."""

from pathlib import Path
from typing import Any

from plumbing.images import arrays, downloads, files, folders, pixels
from plumbing.job.console import fail


def read(source: str, size: int, val_fraction: float, limits: pixels.Limits | None) -> pixels.Splits:
    if not 0 <= val_fraction < 1:
        fail("--val-fraction must be at least 0 and below 1")
    if limits and (len(limits) != 2 or limits[0] >= limits[1]):
        fail("--pixel-range must be two rising numbers, such as 0,4095")
    path = downloads.download(source) if source.startswith(("http://", "https://")) else Path(source).expanduser()
    if path.is_file():
        train, val, info = arrays.read_npy(path, val_fraction, limits)
    elif not path.is_dir():
        fail(f"--data {path} does not exist; check the path")
    elif any(path.glob("*idx?-ubyte*")):
        train, val, info = arrays.read_idx_folder(path)
    else:
        train, val, info = folders.read_image_folder(path, val_fraction, size or 32, limits)
    return train, val, info | {"image_size": size or info["image_size"]}


def released_names(data: dict[str, Any]) -> dict[str, Any]:
    """The names that data.py once had, given those that it has today."""
    names: dict[str, Any] = {"doubts": set()}
    for module in (pixels, arrays, files, folders, downloads):
        names |= vars(module)
    public = {name: value for name, value in (names | data).items() if not name.startswith("_")}
    return public | {"__all__": list(public)}
