"""A folder of image files as a dataset: its classes, its split, and its broken files."""

import hashlib
import json
import math
import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from log_utils import warn
from plumbing.images.files import IMAGE_SUFFIXES, deep_samples, read_image, refuse_narrow_colour
from plumbing.images.pixels import Limits, Scale, Splits, find_scale
from plumbing.messages import fail

SAMPLED_FILES = 64  # to find the scale
FEW_BROKEN = 3  # so many broken files are borne in any folder,
BROKEN_SHARE = 0.1  # and this share of a larger one,
BROKEN_IN_A_ROW = 50  # unless so many come in a row, as when a disk is gone


def read_image_folder(folder: Path, size: int, val_fraction: float, limits: Limits | None) -> Splits:
    subfolders = {path.name.lower(): path for path in map(Path, visible_entries(folder)) if path.is_dir()}
    train_folder = val_folder = subfolders.get("train", folder)
    names = list(find_images(train_folder))
    if not names:
        fail(f"{train_folder} has no usable image; check --data")
    val_folders = [subfolders[name] for name in ("val", "valid", "validation") if name in subfolders]
    if val_folders and "train" in subfolders:
        val_folder = val_folders[0]
        train, val = names, sorted(find_images(val_folder), key=name_hash)  # so that the first few are of many classes
    else:
        by_hash = sorted(names, key=name_hash)
        held_out = int(len(names) * val_fraction)
        train, val = by_hash[held_out:], by_hash[:held_out]
    classes = sorted({class_of(name) for name in names})
    unknown = {class_of(name) for name in val} - set(classes)
    if unknown:
        fail(f"{val_folder} has the class {min(unknown)!r}, which {train_folder} lacks; give both the same subfolders")

    sampled = [train_folder / name for name in names[:: math.ceil(len(names) / SAMPLED_FILES)]]
    refuse_narrow_colour(sampled, limits)
    scale = Scale(limits, found_in=None) if limits else find_scale(deep_samples(sampled), train_folder)
    train_set = ImageFiles(train_folder, train, classes, size, scale)
    train_set[0]  # refuses a folder with no usable image now, rather than in the first step
    val_set = ValidationFiles(val_folder, val, classes, size, scale)
    return train_set, val_set, {"classes": classes, "channels": 3, "image_size": size}


class ImageFiles:
    def __init__(self, folder: Path, names: list[str], classes: list[str], size: int, scale: Scale) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        # Arrays, because each loader worker would slowly copy a list of Python objects.
        self.names = np.array([os.fsencode(name) for name in names])
        self.labels = np.array([numbers[class_of(name)] for name in names])
        self.folder, self.size, self.scale = folder, size, scale
        self.broken = set[Path]()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        """The next whole image stands in for a broken one, which must not end a long run."""
        for offset in range(BROKEN_IN_A_ROW):
            row = (index + offset) % len(self)
            image = self.try_reading(row)
            if image is not None:
                return image, int(self.labels[row])
        fail(f"there is no usable image at or soon after {self.path(index)}; check --data, and that the disk is there")

    def path(self, row: int) -> Path:
        return self.folder / os.fsdecode(self.names[row])

    def try_reading(self, row: int) -> Image.Image | None:
        path = self.path(row)
        try:
            return read_image(path, self.size, self.scale)
        except MemoryError:  # not the file's fault
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            if path not in self.broken:
                warn(f"skipping the broken image {path} ({error})")
            self.broken.add(path)
        if len(self.broken) > max(FEW_BROKEN, BROKEN_SHARE * len(self)):
            fail(f"too many images cannot be read: {len(self.broken)} in {self.folder} so far; mend or remove them")
        return None


class ValidationFiles(ImageFiles):
    """A stand-in would count twice, so broken files are left out at the start."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        broken = self.find_broken(self.suspects()) if len(self) else []
        self.names = np.delete(self.names, broken)
        self.labels = np.delete(self.labels, broken)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image = self.try_reading(index)
        if image is None:
            fail(f"the validation image {self.path(index)} broke during the run; restore it, and run again")
        return image, int(self.labels[index])

    def find_broken(self, rows: Sequence[int]) -> list[int]:
        progress = tqdm(rows, desc="checking the validation images", delay=3)
        return [row for row in progress if self.try_reading(row) is None]

    def suspects(self) -> Sequence[int]:
        """The rows that failed when one process read these very files, so that other ranks and resumes need not."""
        rows = range(len(self))
        digest = hashlib.sha256(repr(self.scale).encode())
        for path in map(self.path, rows):
            digest.update(os.fsencode(path.absolute()))
            with suppress(OSError):  # a dangling link
                status = path.stat()
                digest.update(f" {status.st_size} {status.st_ctime_ns} ".encode())
        try:
            record = cache_folder() / f"checked-{digest.hexdigest()[:16]}.json"
            with FileLock(record.with_suffix(".lock")):
                if not record.exists() or not record.stat().st_size:
                    record.write_text(json.dumps(self.find_broken(rows)))
                return json.loads(record.read_text())
        except (OSError, ValueError):  # the cache only saves time
            return rows


def canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS and Linux spell accents differently


def name_hash(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(canonical(name))).digest()


def class_of(name: str) -> str:
    return canonical(name.partition("/")[0]) if "/" in name else "."


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(entries, key=lambda entry: canonical(entry.name))


def find_images(folder: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yields each image's relative path, in the same order on every machine."""
    real = folder.resolve()
    if real in ancestors:  # links may form a loop
        return
    for entry in visible_entries(folder):
        if os.path.isdir(entry):
            yield from find_images(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield prefix + entry.name


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "train-template")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
