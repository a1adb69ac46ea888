"""The shipped data.py."""

import gzip
import io
import os
import struct
import sys
import tarfile
import threading
import unicodedata
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

import data
from harness import ROOT, Job

ORANGE = (250, 120, 10)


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
        ("deep.png", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), {}, 100),
        ("deep.tif", Image.fromarray(np.full((4, 4), 100 * 257, ">u2")), {}, 100),
        ("float.tiff", Image.new("F", (4, 4), 0.4), {}, 102),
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


def test_the_split_is_the_same_everywhere_and_a_change_shows(tmp_path):
    for folder, form, order in (("linux", "NFC", range(20)), ("mac", "NFD", range(19, -1, -1))):
        for n in order:
            put(tmp_path / folder / unicodedata.normalize(form, f"{'éf'[n % 2]}/ü{n}.bmp"), Image.new("L", (4, 4), n))
    (train, val, info), (_, other_val, other_info) = (build(tmp_path / f, val_fraction=0.2) for f in ("linux", "mac"))
    held_out, trained = (pixels(part, info)[:, 0, 0, 0].tolist() for part in (val, train))
    assert info == other_info and held_out == pixels(other_val, info)[:, 0, 0, 0].tolist()
    assert len(held_out) == 4 and sorted(held_out + trained) == list(range(20))
    put(tmp_path / "linux/f/ü1.bmp")
    assert build(tmp_path / "linux")[2] != info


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


def test_images_are_opened_only_when_asked_for(tmp_path, monkeypatch):
    for n in range(20):
        put(tmp_path / f"{n}.png")
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path, **options: opened.append(path) or open_image(path, **options))
    build(tmp_path)
    assert len(opened) == 1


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


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}], dtype=object), "not a whole .npy array"),
        (np.zeros((5, 5)), "must hold numbers shaped"),
        (np.zeros((0, 8, 8)), "must hold numbers shaped"),
        (np.full((2, 8, 8), -3.0), "scale them"),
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


def test_four_processes_download_once(server, tmp_path):
    server.content = archive("tar", ["pets/cat/1.png", "pets/dog/2.png"])
    source = f"import data; print(data.build_datasets(data.DataConfig({server.url!r}))[2]['classes'])"
    outputs = [
        job.finish()
        for job in [Job([sys.executable, "-c", source], tmp_path, {"PYTHONPATH": str(ROOT)}) for _ in range(4)]
    ]
    assert all("['cat', 'dog']" in output for output in outputs)
    assert server.requests == sum("downloading" in output for output in outputs) == 1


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
