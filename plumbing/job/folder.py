"""The run's folder: choosing and locking it, noticing its loss, and setting files aside in it."""

import itertools
import json
import os
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from log_relay.files import CONFIG_FILE, LOCK_FILE, atomic_write, holding_lock
from log_utils import METRICS_FILE, Record
from plumbing.job.console import fail
from plumbing.job.scope import Scope
from plumbing.job.watchdog import stop_with_error

STOP_FILE = "stopped.json"


def expand(text: str, flag: str) -> Path:
    try:
        path = Path(text).expanduser()
        path.exists()
    except RuntimeError:
        fail(f"{flag} {text} starts with the home of an unknown user; write the whole path")
    except OSError as error:
        fail(f"{flag} cannot be {text[:200]!r} ({error.strerror}); choose another path")
    return path


def choose_out_dir(launch: Any) -> Path:
    if launch.out_dir:
        out_dir = expand(launch.out_dir, "--out-dir")
        return out_dir if launch.eval_only else lock_folder(out_dir)
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        fail("with --max-restarts, give an --out-dir: without one, a restart would start over")
    return Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}")  # made once all checks pass


def lock_folder(out_dir: Path) -> Path:
    for name in (METRICS_FILE, "metrics.abandoned.jsonl", CONFIG_FILE, LOCK_FILE, STOP_FILE, "checkpoints/best.pt"):
        if os.path.isdir(out_dir / name):
            fail(f"{out_dir / name} is a folder, where the run keeps a file; move it, or choose another --out-dir")
    out_dir.mkdir(parents=True, exist_ok=True)
    if Scope.current.enter_context(holding_lock(out_dir / LOCK_FILE)) is None:
        fail(f"another job is using {out_dir}; stop it, or choose another --out-dir")
    return out_dir


class RunFolder(os.PathLike[str]):
    """A path that leads to a new folder once the job has lost its own, so that it never writes into another's."""

    def __init__(self, home: Path) -> None:
        self.current = home
        self.lock: int | None = None  # stays open: closing it would release the lock
        self.moving = threading.Lock()

    def claim(self) -> None:
        self.lock = os.open(lock_folder(self.current) / LOCK_FILE, os.O_RDONLY)
        Scope.current.callback(self.release, self.lock)

    def release(self, lock: int) -> None:
        self.lock = None
        os.close(lock)

    @property
    def path(self) -> Path:
        with self.moving:
            if self.lock is not None and not self.owns(self.lock):
                self.lock = None
                self.move_away()
        return self.current

    def owns(self, lock: int) -> bool:
        try:
            named = os.stat(self.current / LOCK_FILE)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            return True  # a passing error, which a write will report if it lasts
        with suppress(OSError):  # on NFS, a removed file has a stale handle
            return os.path.samestat(named, os.fstat(lock))
        return False

    def move_away(self) -> None:
        home = self.current
        cause = f"this job no longer owns {home}: the folder or its {LOCK_FILE} was removed or replaced"
        for parent in (os.path.normpath(home / ".."), ".", None):
            with suppress(OSError):
                rescue = Path(tempfile.mkdtemp(prefix=f"{home.name[:100]}.rescued-", dir=parent))
                (rescue / "checkpoints").mkdir()
                (rescue / METRICS_FILE).touch()
                self.current = rescue
                stop_with_error(f"{cause}. It has stopped, and saved elsewhere; to go on, pass --out-dir {rescue}")
                return
        fail(f"{cause}, and there is no other place to save")

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.current)

    def __truediv__(self, name: str) -> Path:
        return self.path / name


def free_name(wanted: Path) -> Path:
    numbered = (wanted.with_name(f"{wanted.name}.{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not os.path.lexists(path))


def set_aside(path: Path, suffix: str) -> Path:
    """Renames a file, and never over another."""
    return path.replace(free_name(path.with_suffix(suffix)))


def write_json(path: Path, content: Record) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def read_json(path: Path) -> Record:
    """Empty for a file that is missing, or holds no JSON object."""
    with suppress(FileNotFoundError, ValueError):
        content = json.loads(path.read_bytes())
        return content if isinstance(content, dict) else {}
    return {}
