"""Fetches and unpacks a URL, into the user's cache."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.parse
import urllib.request
import zipfile
import zlib
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from plumbing.images.files import IMAGE_SUFFIXES
from plumbing.images.folders import cache_folder, visible_entries
from plumbing.messages import fail

TRANSFER_ERRORS = (http.client.HTTPException, tarfile.TarError, zipfile.BadZipFile)


def download(url: str) -> Path:
    """Fetches and unpacks `url` once for all processes. It gets its final name only when whole."""
    if urllib.parse.urlsplit(url).password:  # urllib takes it for a port, and would print it in its error
        fail("--data cannot log in with a password in the URL; fetch it yourself and give --data its path")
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
                fail(f"could not get --data ({error}); try again, or fetch it yourself and give --data its path")
            finally:
                shutil.rmtree(scratch)
    return target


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
    return unwrap(folder)


def unwrap(path: Path) -> Path:
    entries = visible_entries(path) if path.is_dir() else []
    if len(entries) != 1 or entries[0].is_symlink() or entries[0].name.lower().endswith(IMAGE_SUFFIXES):
        return path
    return unwrap(Path(entries[0]))
