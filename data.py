"""The examples: labelled square images, drawn on the fly or read from --data.

A fork replaces this file. train.py uses DataConfig, build_datasets and build_collate.
Augment with torch, random or numpy in __getitem__: train.py seeds all three.
"""

import gzip
import hashlib
import http.client
import math
import os
import random
import shutil
import sys
import tarfile
import unicodedata
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from filelock import FileLock
from PIL import Image, ImageDraw, ImageOps
from tqdm import tqdm

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
SHAPES = ["circle", "square", "triangle", "cross", "ring"]
Splits = tuple[Any, Any, dict[str, Any]]  # two sequences of (PIL image, label), and what is known of them


@dataclass
class DataConfig:
    data: str = ""  # a folder of images or IDX files, a .npy file, or a URL of one or of an archive; empty: shapes
    image_size: int = 0  # images are scaled and cropped to this side; 0: an array's own, or 32 for image files
    val_fraction: float = 0.1  # share held out for validation, when the data has no split of its own


def build_datasets(config: DataConfig) -> Splits:
    if config.image_size < 0 or not 0 <= config.val_fraction < 1:
        fail("--image-size must be at least 0, and --val-fraction at least 0 and below 1")
    path = download(config.data) if config.data.startswith(("http://", "https://")) else Path(config.data).expanduser()
    if not config.data:
        train, val = Shapes(range(50_000)), Shapes(range(50_000, 50_500))
        info: dict[str, Any] = {"classes": SHAPES, "channels": 3, "image_size": 24}
    elif path.is_file():
        train, val, info = read_npy(path, config.val_fraction)
    elif not path.is_dir():
        fail(f"--data {path} does not exist; check the path")
    elif any(path.glob("*idx?-ubyte*")):
        train, val, info = read_idx_folder(path)
    else:
        train, val, info = read_image_folder(path, config.val_fraction)
    return train, val, info | {"image_size": config.image_size or info["image_size"]}


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[Any]], dict[str, torch.Tensor]]:
    """Batches are {"image": floats from -1 to 1, as (batch, channels, side, side), "label": class numbers}."""
    size, mode = (info["image_size"],) * 2, "L" if info["channels"] == 1 else "RGB"

    def collate(items: list[tuple[Image.Image, int]]) -> dict[str, torch.Tensor]:
        pixels = np.stack([np.atleast_3d(np.asarray(ImageOps.fit(image, size).convert(mode))) for image, _ in items])
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        return {"image": images, "label": torch.tensor([label for _, label in items])}

    return collate


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def to_8_bits(image: Image.Image) -> Image.Image:
    """Grey or RGB. Pillow's own conversion would clip 16-bit values and show what lies under transparency."""
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image) * (255 if image.mode == "F" else 255 / 65535)
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode == "L" else "RGB")


@dataclass
class Shapes:
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        rng, label = random.Random(self.numbers[index]), self.numbers[index] % len(SHAPES)
        x, y, r = rng.randint(42, 54), rng.randint(42, 54), rng.randint(26, 38)
        colour = f"hsv({rng.randrange(360)}, 75%, 100%)"
        draw = ImageDraw.Draw(image := Image.new("RGB", (96, 96)))
        match SHAPES[label]:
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
        return image, label


# Arrays


@dataclass
class ArrayImages:
    images: np.ndarray  # (count, height, width, channels)
    rows: Sequence[int] | np.ndarray
    labels: np.ndarray | None = None
    limits: tuple[float, float] = (0, 255)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        row, (low, high) = self.rows[index], self.limits
        levels = (self.images[row].astype(np.float32) - low) * (255 / (high - low))
        pixels = levels.round().clip(0, 255).astype(np.uint8)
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


def read_npy(path: Path, val_fraction: float) -> Splits:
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
    ranges = {"|u1": [(0, 255)], "<u2": [(0, 65535)]}.get(images.dtype.str, [(0, 1), (-1, 1), (0, 255)])
    if not (fitting := [(low, high) for low, high in ranges if low <= probe.min() and probe.max() <= high]):
        fail(f"{path} has values from {probe.min()} to {probe.max()}; scale them to 0..1, -1..1 or 0..255")
    rows, held_out = np.random.RandomState(0).permutation(len(images)), int(len(images) * val_fraction)
    train, val = (ArrayImages(images, part, limits=fitting[0]) for part in (rows[held_out:], rows[:held_out]))
    info = {"classes": ["."], "channels": 1 if images.shape[3] < 3 else 3, "image_size": min(images.shape[1:3])}
    return train, val, info | {"fingerprint": f"{zlib.crc32(probe.tobytes()):08x}"}


# Image folders


class ImageFiles:
    def __init__(self, folder: Path, names: list[str], classes: list[str]) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        # Arrays, because each loader worker would slowly copy a list of Python objects.
        self.names = np.array([os.fsencode(name) for name in names])
        self.labels = np.array([numbers[class_of(name)] for name in names])
        self.folder, self.broken = folder, set[Path]()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        """The next whole image stands in for a broken one, which must not end a long run."""
        for row in (n % len(self) for n in range(index, index + len(self))):
            path = self.folder / os.fsdecode(self.names[row])
            try:
                with Image.open(path, formats=["PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"]) as image:
                    return to_8_bits(ImageOps.exif_transpose(image)), int(self.labels[row])
            except Exception as error:  # Pillow's decoders raise many kinds
                if path not in self.broken:
                    print(f"warning: skipping the broken image {path} ({error})", file=sys.stderr)
                self.broken.add(path)
        fail(f"{self.folder} has no usable image; check --data")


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


def read_image_folder(folder: Path, val_fraction: float) -> Splits:
    subfolders = {entry.name.lower(): Path(entry) for entry in visible_entries(folder) if os.path.isdir(entry)}
    train_folder = val_folder = subfolders.get("train", folder)
    files = dict(find_images(train_folder))
    val_names = [name for name in ("val", "valid", "validation") if name in subfolders and "train" in subfolders]
    if val_names:
        val_files = dict(find_images(val_folder := subfolders[val_names[0]]))
        train, val = list(files), sorted(val_files, key=name_hash)  # so that the first few are of many classes
    else:  # by a hash of the name, so that adding files leaves most of the others on their side
        by_hash = sorted(files, key=name_hash)
        val_files, held_out = {}, int(len(files) * val_fraction)
        train, val = by_hash[held_out:], by_hash[:held_out]
    classes = sorted({class_of(name) for name in files})
    if unknown := {class_of(name) for name in val} - set(classes):
        fail(f"{val_folder} has the class {min(unknown)!r}, which {train_folder} lacks; give both the same subfolders")
    train_set = ImageFiles(train_folder, train, classes)
    train_set[0]  # refuses a folder with no usable image now, rather than in the first step
    listing = "".join(f"{canonical(name)} {size}\n" for name, size in [*files.items(), *val_files.items()])
    info = {"classes": classes, "channels": 3, "image_size": 32}
    return (
        train_set,
        ImageFiles(val_folder, val, classes),
        info | {"fingerprint": f"{zlib.crc32(os.fsencode(listing)):08x}"},
    )


# Downloads


def download(url: str) -> Path:
    """Fetches and unpacks `url` once for all processes. It gets its final name only when whole."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "train-template")
    cache.mkdir(parents=True, exist_ok=True)
    target = cache / hashlib.sha256(url.encode()).hexdigest()[:16]
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            scratch = target.with_suffix(".partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                fetch(url, scratch / "file")
                unpack(scratch / "file", scratch / "unpacked").rename(target)
            except (OSError, EOFError, ValueError, zlib.error, *TRANSFER_ERRORS) as error:
                fail(f"could not get {url} ({error}); try again, or fetch it yourself and give --data its path")
            finally:
                shutil.rmtree(scratch)
    return target


TRANSFER_ERRORS = (http.client.HTTPException, tarfile.TarError, zipfile.BadZipFile)


def fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
        length = response.length
        with tqdm.wrapattr(response, "read", total=length, desc="downloading") as source:
            shutil.copyfileobj(source, file)
        if length is not None and file.tell() != length:
            raise EOFError(f"the connection ended after {file.tell():,} of {length:,} bytes")


def unpack(file: Path, folder: Path) -> Path:
    """Returns the .npy file itself, or an archive's content without the folders that merely wrap it."""
    with file.open("rb") as start:
        magic = start.read(6)
    if magic == b"\x93NUMPY":
        np.lib.format.open_memmap(file, mode="r")  # raises if it is cut short
        return file
    folder.mkdir()
    if magic.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder)  # strips ".." and leading slashes, and makes no links
    elif tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            tar.extractall(folder, filter="data")  # refuses paths and links that lead outside
    else:
        raise ValueError("it is not a whole zip, tar or .npy file")
    while len(entries := visible_entries(folder)) == 1 and not entries[0].name.lower().endswith(IMAGE_SUFFIXES):
        if entries[0].is_symlink() or not (folder := Path(entries[0])).is_dir():
            break
    return folder
