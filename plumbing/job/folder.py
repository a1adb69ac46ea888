"""The run's folder: choosing and locking it, noticing its loss, and bringing it back to a checkpoint's step."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import __version__ as torch_version

import log_utils
from log_utils import CONFIG_FILE, METRICS_FILE, Record
from plumbing.job.console import fail, say
from plumbing.job.flags import is_due
from plumbing.job.ranks import WORLD_SIZE
from plumbing.job.watchdog import UNDER_TORCHRUN, stop_with_error
from plumbing.saving.files import expand, list_checkpoints

LOCK_FILE = "train.lock"
STOP_FILE = "stopped.json"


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
    if not log_utils.try_lock(out_dir / LOCK_FILE):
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


def set_aside_later_files(out_dir: Path, step: int) -> None:
    folder = out_dir / "checkpoints"
    folder.mkdir(exist_ok=True)
    for partial in folder.glob("*.partial"):
        partial.unlink()
    for number, path in list_checkpoints(out_dir).items():
        if number > step:
            path.replace(path.with_suffix(".damaged"))  # or pruning would count it as recent
    if step == 0 and (folder / "best.pt").exists():  # its settings may be anything
        (folder / "best.pt").replace(folder / "best.abandoned")


def rewind_log(out_dir: Path, cfg: Any, step: int, is_unsettled: bool = False) -> bool:
    """Cuts the log back to `step`. True if that step has yet to be evaluated or recorded."""
    last = log_utils.rewind_metrics(out_dir, step)
    is_unevaluated = is_due(cfg, step, cfg.eval_every) and "perf/eval_seconds" not in last
    is_owed = step > 0 and (last.get("step") != step or is_unevaluated or is_unsettled)
    if is_owed:
        log_utils.rewind_metrics(out_dir, step - 1)
    return is_owed


def write_json(path: Path, content: Record) -> None:
    with log_utils.atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def announce(out_dir: Path, config: Record) -> None:
    write_json(out_dir / CONFIG_FILE, config | {"git_commit": git_commit(), "torch_version": torch_version})
    say(f"to resume: {resume_command(out_dir)}")


def reason_for_stop(out_dir: Path, step: int) -> str:
    """Why stop_run ended the run at this step, if it did. A stop at another step was never saved, or is undone."""
    path = out_dir / STOP_FILE
    if not path.exists():
        return ""
    try:
        note = json.loads(path.read_bytes())
        if note["step"] == step:
            return note["reason"]
    except (ValueError, KeyError, TypeError):
        fail(f"{path} is damaged; delete it to train on")
    path.unlink()
    return ""


def git_commit() -> str | None:
    with suppress(OSError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or None
    return None


def resume_command(out_dir: Path) -> str:
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(WORLD_SIZE)
    torchrun = f"torchrun --nproc-per-node {WORLD_SIZE}" if one_node else "torchrun [the same options]"
    folder = [] if any(re.match("--out[-_]dir", word) for word in sys.argv) else ["--out-dir", str(out_dir)]
    module = getattr(sys.modules["__main__"], "__spec__", None)
    script = ["-m", module.name] if module else sys.argv[:1]
    return f"{torchrun if UNDER_TORCHRUN else 'python'} {shlex.join(script + sys.argv[1:] + folder)}"
