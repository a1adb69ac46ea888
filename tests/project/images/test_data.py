"""The shipped data.py, and its readers in plumbing/images."""

import gzip
import io
import multiprocessing
import os
import shutil
import struct
import sys
import tarfile
import threading
import unicodedata
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import data
from harness import PATIENCE, ROOT, Job
from plumbing.images import files

ORANGE = (250, 120, 10)


@pytest.fixture(autouse=True)
def fresh_start(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def opened(monkeypatch):
    paths, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path, **options: paths.append(path) or open_image(path, **options))
    return paths


def build(source, **options):
    return data.build_datasets(data.DataConfig(data=str(source), **{"val_fraction": 0} | options))


def pixels(dataset, info):
    """As (item, row, column, channel), from 0 to 255."""
    batch = data.build_collate(data.DataConfig(), info)([dataset[i] for i in range(len(dataset))])
    return ((batch["image"] + 1) * 127.5).round().permute(0, 2, 3, 1).numpy()


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (9, 7), ORANGE)).save(path, **options)


def write_idx(folder, suffix=""):
    images = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 8, 8)
    for split, count in (("train", 3), ("t10k", 2)):
        files = {
            "images-idx3": struct.pack(">4I", 0x803, count, 8, 8) + images[:count].tobytes(),
            "labels-idx1": struct.pack(">2I", 0x801, count) + bytes([2, 0, 1][:count]),
        }
        for kind, content in files.items():
            (folder / f"{split}-{kind}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return images


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files(tmp_path, suffix):
    images = write_idx(tmp_path, suffix)
    train, val, info = build(tmp_path)
    assert (pixels(train, info)[..., 0] == images).all() and len(val) == 2
    assert [label for _, label in map(train.__getitem__, range(3))] == [2, 0, 1] and len(info["classes"]) == 3
    path = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    content = path.read_bytes()
    for length in (0, 6, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(SystemExit, match=f"{path.name} is truncated"):
            build(tmp_path)
    path.unlink()
    with pytest.raises(SystemExit, match="lacks t10k-images-idx3-ubyte"):
        build(tmp_path)


def palette_image():
    (image := Image.new("P", (5, 5), 1)).putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.PNG", Image.new("L", (40, 20), 77), {}, 77),
        ("bits.png", Image.new("1", (4, 4), 1), {}, 255),
        ("palette.gif", palette_image(), {}, ORANGE),
        ("clear palette.png", palette_image(), {"transparency": 1}, 255),
        ("half clear.png", Image.new("RGBA", (4, 9), (255, 0, 0, 128)), {}, (255, 127, 127)),
        ("grey and clear.png", Image.new("LA", (4, 4), (0, 0)), {}, 255),
        ("cmyk.JpEg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"quality": 100}, (255, 0, 0)),
        ("deep.png", Image.fromarray(np.full((4, 4), 200 * 257, np.uint16)), {}, 200),
        ("deep.tif", Image.fromarray(np.full((4, 4), 200 * 257, ">u2")), {}, 200),
        ("float.tiff", Image.new("F", (4, 4), 0.8), {}, 204),
        ("café.webp", Image.new("RGB", (300, 200), ORANGE), {"lossless": True}, ORANGE),
    ],
)
def test_each_kind_of_file_gives_the_right_pixels(tmp_path, name, image, options, expected):
    put(tmp_path / name, image, **options)
    train, _, info = build(tmp_path, image_size=8)
    assert pixels(train, info).shape == (1, 8, 8, 3) and abs(pixels(train, info) - expected).max() <= 1


def test_exif_rotation_and_the_centre_crop(tmp_path):
    stored = np.arange(8, dtype=np.uint8).reshape(2, 4) * 30
    (exif := Image.Exif())[0x0112] = 6  # to be shown a quarter turn clockwise
    put(tmp_path / "a.png", Image.fromarray(stored), exif=exif)
    train, _, info = build(tmp_path, image_size=2)
    assert pixels(train, info)[0, ..., 0].tolist() == [[150, 30], [180, 60]]


def test_classes_links_and_clutter(tmp_path):
    for name in ["set/b b/1.png", "set/b b/deep/er/2.JPG", "set/é/3.png", "outside/4.png"]:
        put(tmp_path / name)
    for name in ["set/.hidden/5.png", "set/é/._3.png", "set/__MACOSX/é/3.png"]:
        put(tmp_path / name)
    (tmp_path / "set/é/notes.txt").touch()
    (tmp_path / "set/empty").mkdir()
    (tmp_path / "set/a").symlink_to(tmp_path / "outside")
    (tmp_path / "set/b b/loop").symlink_to(tmp_path / "set")
    train, _, info = build(tmp_path / "set")
    assert info["classes"] == ["a", "b b", "é"]
    assert sorted(train[i][1] for i in range(len(train))) == [0, 1, 1, 2]


def test_train_and_val_folders(tmp_path):
    for name in ["train/cat/1.png", "train/dog/2.png", "val/dog/3.png", "test/dog/4.png"]:
        put(tmp_path / name)
    train, val, info = build(tmp_path)
    assert (len(train), len(val), val[0][1], info["classes"]) == (2, 1, 1, ["cat", "dog"])
    put(tmp_path / "val/fox/5.png")
    with pytest.raises(SystemExit, match="class 'fox'"):
        build(tmp_path)


def test_the_split_is_the_same_everywhere_and_info_outlasts_more_data(tmp_path):
    for folder, form, order in (("linux", "NFC", range(20)), ("mac", "NFD", range(19, -1, -1))):
        for n in order:
            put(tmp_path / folder / unicodedata.normalize(form, f"{'éf'[n % 2]}/ü{n}.bmp"), Image.new("L", (4, 4), n))
    (train, val, info), (_, other_val, other_info) = (build(tmp_path / f, val_fraction=0.2) for f in ("linux", "mac"))
    held_out, trained = (pixels(part, info)[:, 0, 0, 0].tolist() for part in (val, train))
    assert info == other_info and held_out == pixels(other_val, info)[:, 0, 0, 0].tolist()
    assert len(held_out) == 4 and sorted(held_out + trained) == list(range(20))
    put(tmp_path / "linux/f/new.bmp")
    assert build(tmp_path / "linux")[2] == info == {"classes": ["f", "é"], "channels": 3, "image_size": 32}


def test_the_splits_and_their_order_are_those_that_stored_runs_rest_on(tmp_path):
    """The numbers are what 7640707 gives."""
    put_numbered(tmp_path / "flat", 10)
    put_numbered(tmp_path / "split/train", 4)
    put_numbered(tmp_path / "split/val", 4)
    np.save(tmp_path / "a.npy", np.arange(10, dtype=np.uint8).repeat(64).reshape(10, 8, 8))
    expected = {
        "flat": ([1, 8, 9, 7, 0, 2, 6], [3, 4, 5]),
        "split": ([0, 1, 2, 3], [3, 1, 0, 2]),
        "a.npy": ([9, 1, 6, 7, 3, 0, 5], [2, 8, 4]),
    }
    for name, orders in expected.items():
        train, val, info = build(tmp_path / name, val_fraction=0.3)
        assert (numbers(train, info), numbers(val, info)) == orders


def test_a_files_name_is_printed_as_text(tmp_path, capsys):
    folder = tmp_path / "\x1b[2Jé"
    put(folder / "train/a.png")
    (folder / "val").mkdir()
    (folder / "val/\x1b]0;title\x07\n\u202e.png").write_text("broken")
    build(folder)
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.isprintable() and r"\x1b[2Jé/val/\x1b]0;title\x07\n\u202e.png" in warning
    with pytest.raises(SystemExit, match=r"\\x1b\[2Jé/gone does not exist"):
        build(folder / "gone")


def test_a_broken_image_is_named_and_no_usable_one_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="no usable image"):
        build(tmp_path)
    put(cut := tmp_path / "cut.png", Image.effect_noise((64, 64), 50))
    os.truncate(cut, 500)
    (tmp_path / "dangling.png").symlink_to("nowhere")
    with pytest.raises(SystemExit, match="no usable image"):
        build(tmp_path)
    put(tmp_path / "whole.png")
    capsys.readouterr()
    train, _, info = build(tmp_path)
    assert (pixels(train, info) == ORANGE).all()
    assert capsys.readouterr().err.count(str(cut)) == 1


def put_numbered(folder, count):
    """Each image's grey level is its number."""
    paths = [folder / f"{n:04d}.png" for n in range(count)]
    for number, path in enumerate(paths):
        put(path, Image.new("L", (4, 4), number % 256))
    return paths


def numbers(dataset, info):
    return pixels(dataset, info)[:, 0, 0, 0].tolist()


def test_only_a_few_training_images_are_opened_at_the_start(tmp_path, opened):
    put_numbered(tmp_path, 640)
    build(tmp_path)
    assert len(set(opened)) == 65


def test_the_stand_in_depends_on_the_files_alone(tmp_path):
    paths = put_numbered(tmp_path / "train", 8)
    (tmp_path / "val").mkdir()  # so that the training images stay in the order of their names
    for number in (2, 3, 7):
        paths[number].write_text("broken")
    train, _, info = build(tmp_path)
    for _ in range(100):
        assert numbers(train, info) == [0, 1, 4, 4, 4, 5, 6, 0]
    put_numbered(tmp_path / "train", 8)
    assert numbers(train, info) == list(range(8))


@pytest.mark.parametrize("split", ["train", "val"])
def test_mostly_broken_images_are_refused(tmp_path, split):
    put(tmp_path / "train/0000.png")
    for path in put_numbered(tmp_path / split, 20)[1:]:
        path.write_text("broken")
    with pytest.raises(SystemExit, match="too many images cannot be read"):
        train, _, info = build(tmp_path)
        pixels(train, info)


def test_rare_broken_files_are_borne_and_a_lost_disk_is_noticed_soon(tmp_path, opened):
    for path in put_numbered(tmp_path / "disk/train", 2000)[::30]:
        path.write_text("broken")
    train, _, info = build(tmp_path / "disk", image_size=4)
    assert len(numbers(train, info)) == 2000
    (tmp_path / "disk").rename(tmp_path / "gone")
    opened.clear()
    with pytest.raises(SystemExit, match="that the disk is there"):
        train[0]
    assert len(opened) < 60


def test_a_broken_validation_image_is_left_out_and_the_check_is_not_repeated(tmp_path, opened, capsys):
    put(tmp_path / "train/a.png")
    paths = put_numbered(tmp_path / "val", 10)
    os.truncate(paths[3], 45)  # the header is whole
    for reads in (11, 2):
        opened.clear()
        _, val, info = build(tmp_path)
        assert len(set(opened)) == reads and capsys.readouterr().err.count(str(paths[3])) == 1
        assert sorted(numbers(val, info)) == [0, 1, 2, 4, 5, 6, 7, 8, 9]

    paths[5].write_text("broken")
    with pytest.raises(SystemExit, match=r"0005\.png broke during the run"):
        numbers(val, info)
    assert sorted(numbers(*build(tmp_path)[1:])) == [0, 1, 2, 4, 6, 7, 8, 9]


def test_validation_is_checked_without_a_cache_and_keeps_its_labels(tmp_path, monkeypatch):
    for number, name in enumerate("abc"):
        for split in ("train", "val"):
            put(tmp_path / split / name / "1.png", Image.new("L", (4, 4), number))
    (tmp_path / "val/b/1.png").write_text("broken")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "val/b/1.png"))
    _, val, _ = build(tmp_path)
    assert sorted((image.getpixel((0, 0)), label) for image, label in (val[0], val[1])) == [(0, 0), (2, 2)]
    assert len(val) == 2


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def plain_pillow(path, size):
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    return np.asarray(ImageOps.fit(flat, (size, size)))


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "channels"), [("jpg", 3), ("png", 4), ("png", 2), ("tif", 3), ("webp", 3)])
def test_ordinary_images_are_exactly_as_plain_pillow_gives_them(tmp_path, suffix, channels, orientation):
    path = tmp_path / f"a.{suffix}"
    put(path, Image.fromarray(noise(301, 404, channels)), exif=turned(orientation))
    train, _, info = build(tmp_path, image_size=12)
    assert (pixels(train, info)[0] == plain_pillow(path, 12)).all()


@pytest.mark.parametrize(("name", "tolerance"), [("a.jpg", 2), ("a.bmp", 0)])
def test_a_photo_is_shrunk_as_it_is_read(tmp_path, monkeypatch, name, tolerance):
    photo = Image.fromarray(noise(7, 9)).resize((2001, 1203), Image.Resampling.NEAREST)  # sharp edges show any shift
    put(tmp_path / name, photo, exif=turned(6))
    decoded, flatten = [], files.flatten
    monkeypatch.setattr(files, "flatten", lambda image: decoded.append(image.size) or flatten(image))
    train, _, info = build(tmp_path, image_size=16)
    assert train[0][0].size == (16, 16) and decoded[0] == ((251, 151) if tolerance else photo.size)
    assert abs(pixels(train, info)[0] - plain_pillow(tmp_path / name, 16)).max() <= tolerance


def test_an_item_keeps_no_file_open(tmp_path):
    put(tmp_path / "a.pgm", Image.new("L", (32, 32), 7))
    train, _, _ = build(tmp_path)
    before = len(os.listdir("/dev/fd"))
    items = [train[0] for _ in range(20)]
    assert len(os.listdir("/dev/fd")) < before + len(items)


ORIENTATION_6 = struct.pack("<HHII", 0x0112, 3, 1, 6)
RESOLUTION_AS_TEXT = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("tags", "turns"),
    [(b"II*\0\x08\0\0\0\x02\0" + ORIENTATION_6 + RESOLUTION_AS_TEXT + bytes(4), -1), (b"no tags at all", 0)],
)
def test_odd_tags_do_not_break_an_image(tmp_path, capsys, suffix, tags, turns):
    stored = np.kron([[0, 80], [160, 240]], np.ones((8, 8))).astype(np.uint8)
    put(tmp_path / f"a.{suffix}", Image.fromarray(stored), exif=b"Exif\0\0" + tags, quality=100, lossless=True)
    train, _, info = build(tmp_path, image_size=16)
    assert abs(pixels(train, info)[0, ..., 0] - np.rot90(stored, turns)).max() <= 1
    assert not capsys.readouterr().err


RAMP = np.arange(256).reshape(16, 16)


def write_tiff(path, values, white_is_zero=False):
    """By hand, since Pillow writes only some of the types that it reads."""
    tags = {256: 16, 257: 16, 258: 8 * values.itemsize, 262: int(not white_is_zero), 273: 8, 279: values.nbytes}
    tags[339] = {"u": 1, "i": 2, "f": 3}[values.dtype.kind]
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + values.nbytes) + values.tobytes() + directory)


def write_set(folder, form, images):
    """As one array, or as a file for each image."""
    if form == "npy":
        np.save(folder / "a.npy", np.stack(images))
        return folder / "a.npy"
    (folder / "train").mkdir()
    (folder / "val").mkdir()  # so that the training images stay in the order of their names
    for number, values in enumerate(images):
        path = folder / f"train/{number:04d}.{form}"
        if form == "tif":
            write_tiff(path, values)
        else:
            put(path, Image.fromarray(values))
    return folder


def ramp(dtype, low, high):
    return (low + RAMP * (high - low) / 255).astype(dtype)


@pytest.mark.parametrize(
    ("form", "dtype", "low", "high"),
    [
        *[(form, "<u2", 0, 65535) for form in ("npy", "tif", "png", "pgm")],
        *[(form, "<f4", low, high) for form in ("npy", "tif") for low, high in [(0, 1), (-1, 1), (0, 255)]],
        ("tif", "<i4", 0, 255),
    ],
)
def test_a_dark_image_is_read_on_its_sets_scale(tmp_path, capsys, form, dtype, low, high):
    dark = np.full((16, 16), low + (high - low) / 255, dtype)
    train, _, info = build(write_set(tmp_path, form, [dark, ramp(dtype, low, high)]), image_size=16)
    first, second = sorted(pixels(train, info)[..., 0], key=np.sum)
    assert (first == 1).all() and (second == RAMP).all() and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("form", "dtype", "low", "high"),
    [
        *[(form, "<u2", 0, high) for form in ("npy", "png") for high in (255, 4080, 16320)],
        *[(form, "<f4", low, high) for form in ("npy", "tif") for low, high in [(-1000, 3080), (0, 16), (-0.1, 1)]],
        ("tif", "<u4", 0, 2**32 - 1),
        ("tif", "<i2", -32768, 32767),
    ],
)
def test_a_doubtful_range_is_refused_and_the_flag_settles_it(tmp_path, capsys, form, dtype, low, high):
    source = write_set(tmp_path, form, [ramp(dtype, low, high)])
    with pytest.raises(SystemExit, match=r"no certain range.*--pixel-range"):
        build(source)
    train, _, info = build(source, image_size=16, pixel_range=(low, high))
    assert (pixels(train, info)[..., 0] == RAMP).all() and not capsys.readouterr().err
    with pytest.raises(SystemExit, match="two rising numbers"):
        build(source, pixel_range=(high, low))


def test_files_are_never_scaled_one_by_one(tmp_path):
    source = write_set(tmp_path, "tif", [np.full((16, 16), value, "<f4") for value in (1, 2, 200, 300)])
    with pytest.raises(SystemExit, match="from 0 to 300, of no certain range"):
        build(source)
    train, _, info = build(source, pixel_range=(0, 300))
    assert numbers(train, info) == [1, 2, 170, 255]


@pytest.mark.parametrize(
    ("form", "images"),
    [("tif", [ramp("<f4", 0, 1), ramp("<u2", 0, 65535)]), ("npy", [(RAMP % 2).astype(np.uint8)])],
)
def test_mixed_types_and_bytes_of_0_and_1_are_refused(tmp_path, form, images):
    with pytest.raises(SystemExit, match="no certain range"):
        build(write_set(tmp_path, form, images))


@pytest.mark.parametrize(
    ("form", "usual", "odd", "name"),
    [
        ("npy", ramp("<f4", 0, 1), ramp("<f4", 0, 200), "image 1 of the array"),
        ("tif", ramp("<f4", 0, 1), ramp("<f4", 0, 200), "0001.tif"),
        ("tif", ramp("<u2", 0, 65535), ramp("<f4", 0, 1), "0001.tif"),
        ("png", ramp("u1", 0, 255), ramp("<u2", 0, 255), "0001.png"),
    ],
)
def test_an_image_that_the_first_look_missed_is_refused_if_it_is_off_the_scale(tmp_path, form, usual, odd, name):
    train, _, info = build(write_set(tmp_path, form, [usual, odd, *[usual] * 300]))
    with pytest.raises(SystemExit, match=f"{name} holds .*--pixel-range"):
        pixels(train, info)


def test_floats_that_are_missing_and_tiffs_where_white_is_zero(tmp_path):
    with_gap = ramp("<f4", 0, 1)
    with_gap[0, 0] = np.nan
    for values, white_is_zero in (with_gap, False), (ramp("<u2", 65535, 0), True):
        write_tiff(tmp_path / "a.tif", values, white_is_zero)
        train, _, info = build(tmp_path, image_size=16)
        assert (pixels(train, info)[..., 0] == RAMP).all()


def test_validation_is_checked_anew_for_another_pixel_range(tmp_path):
    put(tmp_path / "train/a.png")
    put(tmp_path / "val/a.tif", Image.new("F", (4, 4), -1e6))
    assert len(build(tmp_path, pixel_range=(-1e6, 0))[1]) == 1
    with pytest.raises(SystemExit, match="--pixel-range"):
        build(tmp_path)


def write_png(path, bits, colour_type, row, **extra):
    """Two rows of two pixels, in depths that Pillow cannot write."""
    header = struct.pack(">2I5B", 2, 2, bits, colour_type, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **extra, "IDAT": zlib.compress(2 * (b"\0" + row)), "IEND": b""}.items():
        chunk = name.encode() + body
        content += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def test_colour_of_12_bits_in_16_is_refused(tmp_path):
    write_png(tmp_path / "a.png", 16, 2, struct.pack(">6H", 0, 1000, 2000, 3000, 4000, 4095))
    for limits in (None, (0, 4095)):
        with pytest.raises(SystemExit, match="has 16-bit colour"):
            build(tmp_path, pixel_range=limits)
    assert len(build(tmp_path, pixel_range=(0, 65535))[0]) == 1


@pytest.mark.parametrize(
    ("bits", "clear", "row", "other"),
    [
        (1, [0], bytes([0b01_000000]), 255),
        (2, [1], bytes([0b01_10_0000]), 170),
        (4, [3], bytes([0x35]), 85),
        (8, [3], bytes([3, 5]), 5),
        (16, [0x8080], struct.pack(">2H", 0x8080, 0x8081), 128),
        (
            16,
            [0x1020, 0x3040, 0x5060],
            struct.pack(">6H", 0x1020, 0x3040, 0x5060, 0x1020, 0x3040, 0x5061),
            (16, 48, 80),
        ),
        (16, [16, 48, 80], struct.pack(">6H", 16, 48, 80, 0x1010, 0x3030, 0x5050), (16, 48, 80)),
    ],
)
def test_a_pngs_transparent_colour_at_each_depth(tmp_path, bits, clear, row, other):
    write_png(tmp_path / "a.png", bits, 0 if len(clear) == 1 else 2, row, tRNS=struct.pack(f">{len(clear)}H", *clear))
    train, _, info = build(tmp_path, image_size=2, pixel_range=(0, 65535))
    left, right = pixels(train, info)[0, 0]
    assert (left == 255).all() and (right == other).all()


@pytest.mark.parametrize(("size", "checksum"), [(0, "92de0ce7"), (12, "fbe34021"), (100, "27b72b20")])
def test_the_shapes_are_those_that_older_runs_trained_on(size, checksum):
    train, val, info = data.build_datasets(data.DataConfig(image_size=size))
    for _ in ("drawn", "remembered"):
        items = [train[n] for n in range(0, 50_000, 499)] + [val[n] for n in range(5)]
        batch = data.build_collate(data.DataConfig(), info)(items)
        assert f"{zlib.crc32(batch['image'].numpy().tobytes() + batch['label'].numpy().tobytes()):08x}" == checksum
        items[0][0].paste("red", (0, 0, 9, 9))  # an augmentation in place must not reach the next epoch


def test_a_shape_is_drawn_once_for_all_workers(monkeypatch):
    train, _, info = data.build_datasets(data.DataConfig())
    collate = data.build_collate(data.DataConfig(), info)
    (drawn,) = torch.utils.data.DataLoader(
        train, batch_sampler=[range(10)], collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    monkeypatch.setattr(data, "draw_shape", None)
    assert torch.equal(collate([train[n] for n in range(10)])["image"], drawn["image"])


@pytest.mark.parametrize(
    "store",
    [
        lambda x: x,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x[..., 0],
        lambda x: x / 255,
        lambda x: (x / 127.5 - 1).astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16) * 257,
    ],
)
def test_npy_arrays(tmp_path, store):
    image = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    np.save(tmp_path / "a.npy", store(np.stack([image] * 10)))
    train, val, info = build(tmp_path / "a.npy", val_fraction=0.2)
    assert (len(train), len(val)) == (8, 2) and isinstance(train.images, np.memmap)
    assert (pixels(train, info) == image[..., : info["channels"]]).all()


def test_an_array_is_split_without_overlap_and_scaled_to_the_asked_size(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10, dtype=np.uint8).repeat(64).reshape(10, 8, 8))
    train, val, info = build(tmp_path / "a.npy", val_fraction=0.3, image_size=4)
    assert sorted(numbers(train, info) + numbers(val, info)) == list(range(10))
    assert pixels(val, info).shape == (3, 4, 4, 1)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}], dtype=object), "not a whole .npy array"),
        (np.zeros((5, 5)), "must hold numbers shaped"),
        (np.zeros((0, 8, 8)), "must hold numbers shaped"),
        (np.full((2, 8, 8), np.nan), "--pixel-range"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(SystemExit, match=message):
        build(tmp_path / "a.npy")


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(server.content)))
            self.end_headers()
            self.wfile.write(server.content[: server.cut])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.cut, server.url = 0, None, f"http://127.0.0.1:{server.server_port}/get?id=1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def archive(kind, names):
    Image.new("RGB", (4, 4), ORANGE).save(png := io.BytesIO(), "png")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") if kind == "zip" else tarfile.open(fileobj=buffer, mode="w:gz") as packed:
        for name in names:
            if kind == "zip":
                packed.writestr(name, png.getvalue())
            else:
                (member := tarfile.TarInfo(name)).size = len(png.getvalue())
                packed.addfile(member, io.BytesIO(png.getvalue()))
    return buffer.getvalue()


def print_classes(url):
    print(build(url)[2]["classes"], flush=True)


def test_four_processes_download_once(server, capfd):
    server.content = archive("tar", ["pets/cat/1.png", "pets/dog/2.png"])
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=print_classes, args=[server.url], daemon=True) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
    output = capfd.readouterr()
    assert output.out.count("['cat', 'dog']") == 4 and "downloading" in output.err
    assert server.requests == 1


def test_an_interrupted_download_is_fetched_again(server):
    np.save(buffer := io.BytesIO(), np.zeros((6, 8, 8), np.uint8))
    server.content, server.cut = buffer.getvalue(), 200
    with pytest.raises(SystemExit, match="ended after 200"):
        build(server.url)
    server.cut = None
    assert len(build(server.url)[0]) == len(build(server.url)[0]) == 6 and server.requests == 2


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_cannot_write_outside_its_folder(server, tmp_path, kind):
    server.content = archive(kind, ["a.png", "../../../../escaped.png"])
    if kind == "tar":
        with pytest.raises(SystemExit, match="outside the destination"):
            build(server.url)
    else:
        assert len(build(server.url)[0]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_a_password_in_a_url_is_not_printed(server):
    with pytest.raises(SystemExit, match="cannot log in") as refusal:
        build(server.url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(refusal.value)


ALONE = """
import sys
sys.path.append(sys.argv[1])
from data import DataConfig, build_datasets
print(len(build_datasets(DataConfig())[0]), "shapes; plumbing:", "plumbing" in sys.modules)
sys.path.remove(sys.argv[1])
build_datasets(DataConfig("."))
"""


def test_the_shapes_need_no_plumbing_and_data_asks_for_it(tmp_path):
    shutil.copy(ROOT / "data.py", tmp_path)
    lines = Job([sys.executable, "-c", ALONE, ROOT], tmp_path, {}).finish(1).splitlines()
    assert len(lines) == 2 and "50000 shapes; plumbing: False" in lines
    assert any(line.startswith("error: --data") and "copy plumbing/" in line for line in lines)
