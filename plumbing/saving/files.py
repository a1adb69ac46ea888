"""Checkpoints as files: finding, writing and pruning them, and telling whole from damaged."""

import errno
import io
import os
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from log_relay.files import atomic_write
from log_utils import Record
from plumbing.job.console import briefly, fail, say

FORMAT = 1
READERS = min(8, os.cpu_count() or 1)  # threads that verify a file


def checkpoint_path(out_dir: Path, step: int) -> Path:
    return out_dir / "checkpoints" / f"step_{step:08d}.pt"


def list_checkpoints(out_dir: Path) -> dict[int, Path]:
    """By step, newest first."""
    paths = [path for path in Path(out_dir).glob("checkpoints/step_*.pt") if path.stem[5:].isdecimal()]
    return dict(sorted(((int(path.stem[5:]), path) for path in paths), reverse=True))


def prune(out_dir: Path, keep: int, keep_every: int, kept: set[int]) -> None:
    for step, path in list(list_checkpoints(out_dir).items())[keep:]:
        if step not in kept and not (keep_every and step % keep_every == 0):
            path.unlink()


def read_checkpoint(path: Path) -> Record:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def check_loadable(file: Any) -> None:
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if unsafe:
        fail(f"a checkpoint cannot hold {', '.join(unsafe)}; use only tensors and plain values in info and the state")


def check_savable(value: Any) -> None:
    """Now, and not at the first save."""
    file = io.BytesIO()
    torch.save(value, file)
    check_loadable(io.BytesIO(file.getvalue()))


def checksums(path: Path) -> list[int]:
    with zipfile.ZipFile(path) as archive:
        return [member.CRC for member in archive.infolist()]


def verify(path: Path) -> None:
    """Raises if a checksum is wrong: torch.load does not notice flipped bits."""

    def read_share(share: int) -> None:
        with zipfile.ZipFile(path) as archive:
            members = sorted(archive.infolist(), key=lambda member: member.file_size)
            for member in members[share::READERS]:
                with archive.open(member) as content:
                    while content.read(2**18):
                        pass

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read_share, range(READERS)))


def is_whole(path: Path) -> bool:
    """A file that cannot be read may yet be whole, so that ends the job rather than setting it back."""
    try:
        verify(path)
        content = read_checkpoint(path)
        version = 0 if "script" in content else content["format"]  # train_minimal.py's have no format
    except Exception as error:
        for cause in (error, error.__context__):  # zipfile hides an OSError behind its own
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL, errno.ENOENT):
                fail(f"cannot read {path} ({cause.strerror}); try again, or remove it to go on without it")
        say(f"warning: {path} is damaged ({briefly(error)[:120]})")
        return False
    if version > FORMAT:
        fail(f"{path} has format {version}, but this train.py reads up to format {FORMAT}; update it")
    return True


def write_file(path: Path, content: Record, last_check: Callable[[], None] = lambda: None) -> None:
    """Whole and loadable, or not at all."""
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        file.flush()
        check_loadable(file.name)
        last_check()
