"""Finds and reads checkpoint files, without running code."""

import errno
import zipfile
from pathlib import Path
from typing import Any

import torch

from log_utils import Record
from plumbing.messages import briefly, fail, require, say
from plumbing.ranks import from_rank_zero, gather

FORMAT = 2


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, newest first."""
    paths = [path for path in folder.glob("step_*.pt") if path.stem[5:].isdecimal()]
    return dict(sorted(((int(path.stem[5:]), path) for path in paths), reverse=True))


def read_checkpoint(path: Path) -> Any:
    """Empty if the file is damaged. One that cannot be read may yet be whole, so that ends the job."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not notice flipped bits
                raise ValueError("a checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        for cause in (error, error.__context__):  # zipfile hides an OSError behind its own
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                fail(f"cannot read {path} ({cause.strerror}); try again, or remove it to go on without it")
        say(f"{path} is damaged ({briefly(error).partition('. ')[0]})")
        return {}


def read_newest(source: Path) -> tuple[Path, Record]:
    """The newest whole checkpoint in a folder of them, or that one file. A collective."""
    paths = [source] if source.is_file() else list_checkpoints(source).values()
    path = from_rank_zero(lambda: next(filter(read_checkpoint, paths), None))
    require(path, f"found no checkpoint that loads in {source}; restore one, or name another")
    require(all(gather(path.exists())), f"not every node sees {path}; share the folder")
    return path, torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def require_loadable(file: Any) -> None:
    unsafe = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    require(not unsafe, f"a checkpoint cannot hold {unsafe}; use only tensors and plain values in info and the state")
