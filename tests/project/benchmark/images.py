"""What the shipped data costs, beside the plain Pillow code that one would write by hand.

python tests/project/benchmark/images.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))

import data  # noqa: E402
from plumbing.images.arrays import read_idx  # noqa: E402

FASHION = Path("/usr/share/datasets/fashion-mnist")
BATCH, BATCHES, PHOTOS = 64, 50, 20
# Runs a script and prints its peak. A child's ru_maxrss would include this process's own peak.
WITH_PEAK = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def plain_batch(images, size):
    pixels = np.stack([np.atleast_3d(ImageOps.fit(image, (size, size))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def plain_photos(folder, size):
    paths = sorted(Path(folder).glob("train/*"))
    return plain_batch([ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths], size)


def batch_maker(source, size=0):
    config = data.DataConfig(str(source), size, val_fraction=0)
    train, _, info = data.build_datasets(config)
    collate = data.build_collate(config, info)
    return lambda indices: collate([train[index] for index in indices])["image"]


def timed(fn, *arguments):
    """In processor seconds, which other jobs on the machine disturb less."""
    began = time.process_time()
    result = fn(*arguments)
    return time.process_time() - began, result


def peak_mib(folder, *arguments):
    command = [sys.executable, "-c", WITH_PEAK, *arguments]
    return int(subprocess.check_output(command, cwd=folder).split()[-1]) / 1024


def compare(label, ours, plain):
    batches = [range(start, start + BATCH) for start in range(0, BATCH * BATCHES, BATCH)]
    ours_ms, plain_ms = (1000 * np.median([timed(fn, batch)[0] for batch in batches]) for fn in (ours, plain))
    print(f"{label:40} {ours_ms:6.2f} ms a batch of {BATCH}; plain Pillow {plain_ms:6.2f} ms")


def small_images():
    shapes = batch_maker("")
    for label in ("shapes, first epoch", "shapes, later epochs"):
        compare(label, shapes, lambda indices: plain_batch(map(data.draw_shape, indices), 24))
    if FASHION.exists():
        array = read_idx(FASHION, "train", "images", 3)
        compare("Fashion-MNIST", batch_maker(FASHION), lambda rows: plain_batch(map(Image.fromarray, array[rows]), 28))


def write_photos(folder, suffix):
    """Patches of colour with grain, 24 megapixels each."""
    rng = np.random.default_rng(0)
    patches = Image.fromarray(rng.integers(240, size=(40, 60, 3), dtype=np.uint8)).resize((6000, 4000))
    grain = rng.integers(16, size=(4000, 6000, 1), dtype=np.uint8)
    (folder / "train").mkdir(parents=True)
    first = folder / f"train/0.{suffix}"
    Image.fromarray(np.asarray(patches) + grain).save(first, quality=90, compress_level=1)
    for number in range(1, PHOTOS):
        first.with_stem(str(number)).hardlink_to(first)


def photos(scratch, suffix, sizes):
    folder = scratch / suffix
    write_photos(folder, suffix)
    for size in sizes:
        seconds, ours = timed(batch_maker(folder, size), range(PHOTOS))
        plain_seconds, plain = timed(plain_photos, folder, size)
        gaps = (ours - plain).abs() * 127.5
        print(
            f"{f'{PHOTOS} {suffix} photos to {size} pixels':40} {seconds:6.2f} s; plain Pillow {plain_seconds:6.2f} s"
        )
        print(f"{'  difference, of 255':40} {gaps.mean():6.2f} on average, {gaps.max():.0f} at most")
    flags = f"--data {folder} --out-dir {folder}_run --val-fraction 0 --steps 1 --batch-size {PHOTOS} --sample-steps 1"
    training = peak_mib(ROOT, "train.py", *flags.split(), "--device=cpu")
    plain = peak_mib(ROOT, __file__, folder)
    print(f"{'  peak memory of a whole run':40} {training:6.0f} MiB; plain Pillow, only to load, {plain:.0f} MiB")


def validation_check(scratch, count=2000):
    folder = scratch / "checked"
    (folder / "train").mkdir(parents=True)
    (folder / "val").mkdir()
    Image.effect_noise((500, 375), 10).convert("RGB").save(folder / "train/0.jpg", quality=90)
    for number in range(count):
        shutil.copy(folder / "train/0.jpg", folder / f"val/{number}.jpg")
    start = partial(data.build_datasets, data.DataConfig(str(folder)))
    first, later = timed(start)[0], timed(start)[0]
    print(f"{f'checking {count:,} JPEGs of 500 x 375':40} {first:6.2f} s at the first start, {later:.2f} s later")


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in a loader worker
    if len(sys.argv) > 1:
        plain_photos(sys.argv[1], 32)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            small_images()
            photos(Path(scratch), "jpg", [32, 224])
            photos(Path(scratch), "png", [32])
            validation_check(Path(scratch))
