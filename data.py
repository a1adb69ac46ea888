"""The examples: labelled square images, drawn on the fly or read from --data.

A fork replaces this file. train.py uses DataConfig, build_datasets and build_collate.
Augment with torch, random or numpy in __getitem__: train.py seeds all three.
"""

import gzip
import hashlib
import http.client
import json
import math
import mmap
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
from PIL import ExifTags, Image, ImageColor, ImageDraw, ImageFile, ImageOps
from tqdm import tqdm

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"]
SHAPES = ["circle", "square", "triangle", "cross", "ring"]
Splits = tuple[Any, Any, dict[str, Any]]  # two sequences of (PIL image, label), and what is known of them
Limits = tuple[float, float]  # the stored values of black and of white


@dataclass
class DataConfig:
    data: str = ""  # a folder of images or IDX files, a .npy file, or a URL of one or of an archive; empty: shapes
    image_size: int = 0  # images are scaled and cropped to this side; 0: an array's own, or 32 for image files
    val_fraction: float = 0.1  # share held out for validation, when the data has no split of its own
    pixel_range: Limits | None = None  # black and white, as 0,4095, in .npy files and grey images of over 8 bits


def build_datasets(config: DataConfig) -> Splits:
    if config.image_size < 0 or not 0 <= config.val_fraction < 1:
        fail("--image-size must be at least 0, and --val-fraction at least 0 and below 1")
    if config.pixel_range and (len(config.pixel_range) != 2 or config.pixel_range[0] >= config.pixel_range[1]):
        fail("--pixel-range must be two rising numbers, such as 0,4095")
    path = download(config.data) if config.data.startswith(("http://", "https://")) else Path(config.data).expanduser()
    if not config.data:
        size = config.image_size or 24
        train, val = Shapes(range(50_000), size), Shapes(range(50_000, 50_500), size)
        info: dict[str, Any] = {"classes": SHAPES, "channels": 3, "image_size": size}
    elif path.is_file():
        train, val, info = read_npy(path, config.val_fraction, config.pixel_range)
    elif not path.is_dir():
        fail(f"--data {path} does not exist; check the path")
    elif any(path.glob("*idx?-ubyte*")):
        train, val, info = read_idx_folder(path)
    else:
        train, val, info = read_image_folder(path, config.val_fraction, config.image_size or 32, config.pixel_range)
    return train, val, info | {"image_size": config.image_size or info["image_size"]}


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


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def fit(image: Image.Image, size: int) -> Image.Image:
    return image if image.size == (size, size) else ImageOps.fit(image, (size, size))


# Shapes

CANVAS = 96  # shapes are drawn at this side, then scaled
COLOURS = [ImageColor.getrgb(f"hsv({hue}, 75%, 100%)") for hue in range(360)]
MOST_CACHED_BYTES = 2**28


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


def shared_zeros(*shape: int) -> np.ndarray:
    """Bytes that forked loader workers share. They take memory only once they are used."""
    count = math.prod(shape)
    return np.frombuffer(mmap.mmap(-1, count or 1), np.uint8, count).reshape(shape)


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


# Pixel values

FULL_16_BITS = (0, 65535)
FLOAT_RANGES: list[Limits] = [(0, 1), (-1, 1), (0, 255), FULL_16_BITS]
INTEGER_RANGES: list[Limits] = [(0, 255), FULL_16_BITS, (-(2**15), 2**15 - 1)]
SAMPLE_FORMAT, UNSIGNED, WHITE_IS_ZERO = 339, 1, 0  # a TIFF tag, and values of tags
doubts: set[Limits] = set()  # the ranges that a warning has named


def scale(values: np.ndarray, limits: Limits) -> np.ndarray:
    low, high = limits
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    levels = values.astype(np.float32)  # the rest is in place, since an image may be large
    levels -= low
    levels *= 255 / (high - low)
    np.fmax(levels, 0, out=levels)  # NaN, which stands for no data, becomes black too
    np.minimum(levels, 255, out=levels)
    return levels.round(out=levels).astype(np.uint8)


def holds(limits: Limits, least: float, most: float) -> bool:
    low, high = limits
    slack = 0.1 * (high - low) if isinstance(most, float) else 0  # filters make floats overshoot
    return low - slack <= least and most <= high + slack


def doubt(source: str, least: float, most: float, limits: Limits) -> None:
    if limits not in doubts:
        doubts.add(limits)
        guess = f"which are read with {limits[0]} as black and {limits[1]} as white"
        warn(f"{source} has values from {least:g} to {most:g}, {guess}; give --pixel-range to settle it")


def find_limits(image: Image.Image, values: np.ndarray) -> Limits:
    """Only unsigned values of up to 16 bits have a range that the file states. The others are guessed."""
    least = np.min(values, where=np.isfinite(values), initial=0).item()
    most = np.max(values, where=np.isfinite(values), initial=0).item()
    if image.mode == "F":
        ranges = FLOAT_RANGES
        is_plain = holds((0, 1), least, most)
    elif image.mode == "I" and image.format == "TIFF":
        ranges = [*INTEGER_RANGES, (0, np.iinfo(values.dtype).max)]
        is_plain = False
    else:
        (bits,) = tiff_tags(image).get(ExifTags.Base.BitsPerSample, (16,))
        ranges = [(0, 2**bits - 1)]
        is_plain = most == 0 or most >= 2**bits / 16  # cameras put 8 to 12 bits in files of 16
    for limits in ranges:
        if holds(limits, least, most):
            if not is_plain:
                doubt(getattr(image, "filename", "an image"), least, most, limits)
            return limits
    raise ValueError(f"its values go from {least:g} to {most:g}, which needs --pixel-range")


def tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def to_8_bits(image: Image.Image, limits: Limits | None = None) -> Image.Image:
    """Grey or RGB. Pillow's own conversion would clip deep values and show what lies under transparency."""
    if image.mode.startswith(("I", "F")):
        values, tags = np.asarray(image), tiff_tags(image)
        if image.mode == "I" and tags and tags.get(SAMPLE_FORMAT, (UNSIGNED,))[0] == UNSIGNED:
            values = values.view(np.uint32)  # Pillow has only signed ones
        levels = scale(values, limits or find_limits(image, values))
        if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
            levels = 255 - levels
        if "transparency" in image.info:
            levels[values == image.info["transparency"]] = 255
        return Image.fromarray(levels)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


# Arrays


@dataclass
class ArrayImages:
    images: np.ndarray  # (count, height, width, channels)
    rows: Sequence[int] | np.ndarray
    labels: np.ndarray | None = None
    limits: Limits = (0, 255)
    is_guess: bool = False  # the limits come from a few of the images

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        row = self.rows[index]
        values = self.images[row]
        if self.is_guess:
            least, most = float(values.min()), float(values.max())
            if not holds(self.limits, least, most):
                doubt(f"image {row} of the array", least, most, self.limits)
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


# Image files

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


def read_image(path: Path, size: int = 0, limits: Limits | None = None) -> Image.Image:
    """Upright, in 8 bits, and at once cut to `size` if that is given: a batch of whole photos would fill the memory."""
    with Image.open(path, formats=IMAGE_FORMATS) as file:
        enough = PHOTO_MARGIN * size
        is_photo = file.width * file.height > PHOTO_PIXELS and 0 < 2 * enough <= min(file.size)
        draft = file.draft(None, (enough, enough)) if is_photo else None
        if file.format == "PNG" and "transparency" in file.info:
            mend_transparency(file, path)
        file.load()
        image = to_8_bits(file, limits)
        turn = find_turn(file)
    if draft:
        _, (_, _, width, height) = draft  # with their fractions, which the image's own size rounds up
        side = min(width, height)
        left, top = (width - side) / 2, (height - side) / 2
        image = image.resize((size, size), box=(left, top, left + side, top + side))
    if turn is not None:
        image = image.transpose(turn)
    image = fit(image, size) if size else image
    return image.copy() if image is file else image  # Pillow maps some files, which keeps them open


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


# Image folders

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
            image = read_image(path, self.size, self.limits)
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


# Downloads


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "train-template")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def download(url: str) -> Path:
    """Fetches and unpacks `url` once for all processes. It gets its final name only when whole."""
    target = cache_folder() / hashlib.sha256(url.encode()).hexdigest()[:16]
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
