"""A folder of image files as a dataset: its classes, its split, and its broken files."""

import hashlib
import json
import os
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from plumbing.images.files import IMAGE_SUFFIXES, read_image
from plumbing.images.pixels import Limits, Splits, warn
from plumbing.job.console import fail

FEW_BROKEN = 3  # so many broken files are borne in any folder,
BROKEN_SHARE = 0.1  # and this share of a larger one,
BROKEN_BURST = 50  # unless so many come close together


class ImageFiles:
    def __init__(
        self, folder: Path, names: list[str], classes: list[str], size: int = 0, limits: Limits | None = None
    ) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        # Arrays, because each loader worker would slowly copy a list of Python objects.
        self.names = np.array([os.fsencode(name) for name in names])
        self.labels = np.array([numbers[class_of(name)] for name in names])
        self.folder, self.size, self.limits = folder, size, limits
        self.doubts = set[Limits]()
        self.broken = set[Path]()
        self.burst = 0.0  # rises with each newly broken file, and falls slowly with each whole one

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        """The next whole image stands in for a broken one, which must not end a long run."""
        for offset in range(len(self)):
            row = (index + offset) % len(self)
            image = self.try_reading(row)
            if image is not None:
                return image, int(self.labels[row])
        fail(f"{self.folder} has no usable image; check --data")

    def path(self, row: int) -> Path:
        return self.folder / os.fsdecode(self.names[row])

    def try_reading(self, row: int) -> Image.Image | None:
        path = self.path(row)
        try:
            image = read_image(path, self.size, self.limits, self.doubts)
        except MemoryError:  # not the file's fault
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            if path not in self.broken:
                self.note_broken(path, error)
            return None
        self.burst = max(0, self.burst - BROKEN_SHARE)
        return image

    def note_broken(self, path: Path, error: Exception) -> None:
        self.broken.add(path)
        self.burst += 1
        if self.burst > BROKEN_BURST or len(self.broken) > max(FEW_BROKEN, BROKEN_SHARE * len(self)):
            problem = f"too many images cannot be read: {len(self.broken)} so far, the last {path} ({error})"
            fail(f"{problem}; check that the disk is there, and mend or remove the broken files")
        warn(f"skipping the broken image {path} ({error})")


class ValidationFiles(ImageFiles):
    """A stand-in would count twice, so broken files are left out at the start."""

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image = self.try_reading(index)
        if image is None:
            fail(f"the validation image {self.path(index)} broke during the run; restore or remove it, and run again")
        return image, int(self.labels[index])

    def leave_out_broken(self) -> None:
        broken = self.find_broken(self.suspects())
        self.names = np.delete(self.names, broken)
        self.labels = np.delete(self.labels, broken)

    def find_broken(self, rows: Sequence[int]) -> list[int]:
        progress = tqdm(rows, desc="checking the validation images", delay=3)
        return [row for row in progress if self.try_reading(row) is None]

    def suspects(self) -> Sequence[int]:
        """The rows that failed when one process read these very files, so that other ranks and resumes need not."""
        rows = range(len(self))
        if not rows:
            return rows
        digest = hashlib.sha256(repr(self.limits).encode())
        for path in map(self.path, rows):
            digest.update(repr((path.absolute(), last_change(path))).encode())
        try:
            record = cache_folder() / f"checked-{digest.hexdigest()[:16]}.json"
            with FileLock(record.with_suffix(".lock")):
                if not record.exists() or not record.stat().st_size:
                    record.write_text(json.dumps(self.find_broken(rows)))
                return json.loads(record.read_text())
        except (OSError, ValueError):  # the cache only saves time
            return rows


def last_change(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_ctime_ns


def canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS and Linux spell accents differently


def name_hash(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(canonical(name))).digest()


def class_of(name: str) -> str:
    return canonical(name.partition("/")[0]) if "/" in name else "."


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(entries, key=lambda entry: canonical(entry.name))


def find_images(folder: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[str, int]]:
    """Yields each image's relative path and size in bytes, in the same order on every machine."""
    if (real := folder.resolve()) not in ancestors:  # links may form a loop
        for entry in visible_entries(folder):
            if entry.name.lower().endswith(IMAGE_SUFFIXES) and not os.path.isdir(entry):
                yield prefix + entry.name, entry.stat().st_size if os.path.exists(entry) else 0
            elif os.path.isdir(entry):
                yield from find_images(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real))


def read_image_folder(folder: Path, val_fraction: float, size: int = 0, limits: Limits | None = None) -> Splits:
    subfolders = {entry.name.lower(): Path(entry) for entry in visible_entries(folder) if os.path.isdir(entry)}
    train_folder = val_folder = subfolders.get("train", folder)
    files = dict(find_images(train_folder))
    val_names = [name for name in ("val", "valid", "validation") if name in subfolders and "train" in subfolders]
    if val_names:
        val_folder = subfolders[val_names[0]]
        val_files = dict(find_images(val_folder))
        train, val = list(files), sorted(val_files, key=name_hash)  # so that the first few are of many classes
    else:  # by a hash of the name, so that adding files leaves most of the others on their side
        by_hash = sorted(files, key=name_hash)
        val_files, held_out = {}, int(len(files) * val_fraction)
        train, val = by_hash[held_out:], by_hash[:held_out]
    classes = sorted({class_of(name) for name in files})
    unknown = {class_of(name) for name in val} - set(classes)
    if unknown:
        fail(f"{val_folder} has the class {min(unknown)!r}, which {train_folder} lacks; give both the same subfolders")
    train_set = ImageFiles(train_folder, train, classes, size, limits)
    train_set[0]  # refuses a folder with no usable image now, rather than in the first step
    val_set = ValidationFiles(val_folder, val, classes, size, limits)
    val_set.leave_out_broken()
    listing = "".join(f"{canonical(name)} {length}\n" for name, length in [*files.items(), *val_files.items()])
    fingerprint = f"{zlib.crc32(os.fsencode(listing)):08x}"
    return train_set, val_set, {"classes": classes, "channels": 3, "image_size": 32, "fingerprint": fingerprint}


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "train-template")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
