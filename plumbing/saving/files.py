"""Checkpoints as files: finding them, telling whole from damaged, and choosing the one to start from."""

import errno
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from log_utils import Record
from plumbing.job.console import briefly, fail, say
from plumbing.job.ranks import RANK, from_rank_zero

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
        version = read_checkpoint(path)["format"]
    except Exception as error:
        for cause in (error, error.__context__):  # zipfile hides an OSError behind its own
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL, errno.ENOENT):
                fail(f"cannot read {path} ({cause.strerror}); try again, or remove it to go on without it")
        say(f"warning: {path} is damaged ({briefly(error)[:120]})")
        return False
    if version > FORMAT:
        fail(f"{path} has format {version}, but this train.py reads up to format {FORMAT}; update it")
    return True


def expand(text: str, flag: str) -> Path:
    try:
        path = Path(text).expanduser()
        path.exists()
    except RuntimeError:
        fail(f"{flag} {text} starts with the home of an unknown user; write the whole path")
    except OSError as error:
        fail(f"{flag} cannot be {text[:200]!r} ({error.strerror}); choose another path")
    return path


def read_other_file(path: Path) -> Record | None:
    """The weights in a file that is a plain state dict. None for a checkpoint of ours."""
    expected = "--init-from takes a run's folder, a checkpoint, or a file from torch.save(model.state_dict(), path)"
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        fail(f"{path} is damaged, or is more than tensors and plain values ({type(error).__name__}); {expected}")
    if isinstance(content, dict) and "format" in content and "ema" in content:
        return None
    if not isinstance(content, dict) or not any(isinstance(value, torch.Tensor) for value in content.values()):
        fail(f"{path} holds no state dict at its top level; {expected}")
    return content


def load_starting_point(out_dir: Path, launch: Any) -> Record:
    """The run's newest whole checkpoint, else the weights and model settings of --init-from, else nothing."""
    resuming = from_rank_zero(lambda: bool(list_checkpoints(out_dir)))
    if not (resuming or launch.init_from):
        return fail("--eval-only needs a checkpoint; give --out-dir or --init-from a run") if launch.eval_only else {}
    source = out_dir if resuming else expand(launch.init_from, "--init-from")
    weights = read_other_file(source) if source.is_file() else None
    if weights:
        say(f"starting from the state dict {source}, with the model's settings from the flags")
        return {"model": weights, "ema": weights, "config": {"model": {}, "data": {}}}

    paths = [source] if source.is_file() else list_checkpoints(source).values()
    path = from_rank_zero(lambda: next(filter(is_whole, paths), None))
    if not path:
        fail(f"found no checkpoint that loads in {source}; restore one, or name another folder")
    expected = from_rank_zero(lambda: checksums(path))
    if not zipfile.is_zipfile(path) or checksums(path) != expected:
        fail(f"rank {RANK} does not see the same checkpoint {path} as rank 0; share the folder, or copy the file")
    say(f"{'resuming' if resuming else 'starting'} from {path}")
    saved = read_checkpoint(path) | {"path": path}
    if resuming:
        return saved
    settings = dict.fromkeys(["model", "data"], saved["config"]["model"])  # a field that both have follows the model
    return {"model": saved["ema"], "ema": saved["ema"], "config": settings, "path": path}
