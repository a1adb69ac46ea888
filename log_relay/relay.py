"""Feeds a run's log to one tracker."""

import importlib
import importlib.util
import itertools
import math
import os
import shlex
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import log_utils
from log_relay.files import CONFIG_FILE, JOB_FILE, atomic_write, inode, parse_record, read_json, try_lock, write_json
from log_relay.jobs import KILLED, read_job, runs_here
from log_relay.lookup import load_tracker
from log_relay.trackers import StartOver, TryAgain, continues_step
from log_utils import METRICS_FILE, Record, _warn

EXIT_WAIT_SECONDS = 20  # for trackers at the end of a job; torchrun allows 30 after a signal
FIRST_PORTION = 32  # records of a backlog; each later portion has four times as many
SILENCE_SECONDS = 600  # without a record, after which a job on another machine may be taken for killed
EXIT_WARNED = 75


def _tail_log(path: Path) -> Iterator[tuple[int, bytes, bytes] | None]:
    """Yields (number, line, checksum of the log so far), or None while there is no whole new line.

    It starts again from line 1 when the log is rolled back.
    """
    offset, number, checksum, previous = 0, 0, 0, b""
    while True:
        lines = []
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset - len(previous))
            lines = file.readlines(len(previous) + 2**16)
        if previous and (not lines or lines.pop(0) != previous):
            offset, number, checksum, previous = 0, 0, 0, b""
        elif not lines or not lines[0].endswith(b"\n"):
            yield None
        else:
            for previous in (line for line in lines if line.endswith(b"\n")):
                offset, number = offset + len(previous), number + 1
                checksum = zlib.crc32(previous, checksum)
                yield number, previous, checksum.to_bytes(4, "big")


@dataclass
class Relay:
    """Feeds a run's log to one tracker. A ledger holds a checksum for each line that the tracker has."""

    run_dir: Path
    name: str
    following: bool
    belongs_to_job: bool
    interrupted: threading.Event
    deadline: float = math.inf  # for the last record, so that there is time left to close the tracker
    backlog_bytes: int = 0
    portion: int = FIRST_PORTION
    folder_inode: int | None = None
    is_done: bool = False

    def run(self) -> bool:
        try:
            self.deliver()
        except (Exception, SystemExit) as error:
            if self.has_lost_folder():
                _warn(f"tracker {self.name} stopped, as {self.run_dir} was moved or removed")
            else:
                warn_undelivered(self.run_dir, self.name, f"{type(error).__name__}: {error}")
            return False
        return True

    def deliver(self) -> None:
        while not any((self.run_dir / file).exists() for file in (CONFIG_FILE, METRICS_FILE)):
            if not self.following or self.interrupted.wait(0.2):
                return
        self.folder_inode = os.fstat(os.open(self.run_dir, os.O_RDONLY)).st_ino  # left open: see inode
        if self.belongs_to_job:
            with suppress(FileNotFoundError):
                self.backlog_bytes = (self.run_dir / METRICS_FILE).stat().st_size
        destination = self.destination()
        folder = self.run_dir / "relay"
        folder.mkdir(exist_ok=True)
        while not try_lock(folder / f"{destination}.lock"):
            if not self.belongs_to_job:
                raise RuntimeError("another relay is sending this run there; stop that one first")
            time.sleep(0.2)
        may_retry = True
        while not (self.is_done or self.interrupted.is_set()):
            try:
                self.session(folder / f"{destination}.sent", folder / f"{destination}.job")
            except TryAgain:
                if not may_retry or self.interrupted.is_set():
                    raise
                may_retry = False
                self.is_done = False
            except StartOver as cause:
                self.is_done = False
                for ledger in (destination, self.name):  # offline, the ledger of the server is as wrong
                    (folder / f"{ledger}.sent").unlink(missing_ok=True)
                _warn(f"{cause}; sending all records again, to a new run")

    def destination(self) -> str:
        """The ledger's name. What wandb took while offline or disabled, its server still lacks."""
        if self.name != "wandb":
            return self.name.replace(":", "-")
        mode = importlib.import_module("wandb").setup().settings.mode
        return "wandb" if mode == "online" else f"wandb-{mode}"

    def has_lost_folder(self) -> bool:
        return self.folder_inode not in (None, inode(self.run_dir))

    def check_folder(self) -> None:
        if self.has_lost_folder():  # what stands there now is another job's
            raise FileNotFoundError(self.run_dir)

    def session(self, ledger_path: Path, outcome_path: Path) -> None:
        """Opens the tracker, sends the records that it lacks, closes it, and notes what it now has."""
        told = {}
        with suppress(ValueError):
            told = read_json(outcome_path)
        failure = None
        with tempfile.TemporaryFile(dir=ledger_path.parent) as ledger:
            with suppress(FileNotFoundError), ledger_path.open("rb") as earlier:
                shutil.copyfileobj(earlier, ledger)
            records = self.unsent_records(ledger, told)
            first = list(itertools.islice(records, 1))
            if not first:
                return
            with load_tracker(self.name)(self.run_dir, read_json(self.run_dir / CONFIG_FILE)) as sink:
                try:
                    for record in filter(None, itertools.chain(first, records)):
                        sink(record)
                except Exception as error:  # what it took before this may yet be delivered
                    failure = error
                self.check_folder()
                job = read_job(self.run_dir)  # before the tracker reads it, so that we never count a later one
            # Only now: until a tracker has closed well, its records may sit in a queue.
            with atomic_write(ledger_path) as file:
                ledger.seek(0)
                shutil.copyfileobj(ledger, file)
        if failure:
            raise failure
        if job.get("exit_code") is not None:
            write_json(outcome_path, job)

    def is_over(self, job: Record) -> bool:
        """Some mounts show no lock to other machines, and there a living job looks killed."""
        if job.get("exit_code") != KILLED or runs_here(job):
            return job.get("exit_code") is not None
        files = [self.run_dir / JOB_FILE, self.run_dir / METRICS_FILE]
        return time.time() - max(file.stat().st_mtime for file in files if file.exists()) > SILENCE_SECONDS

    def unsent_records(self, ledger: IO[bytes], told: Record) -> Iterator[Record | None]:
        """Yields None to open the tracker without a record, and ends when it should close.

        A record enters the ledger when the next is asked for. `told` is the last outcome that the tracker learned.
        """
        config = read_json(self.run_dir / CONFIG_FILE)
        opened_for = None  # the job's note as it was when the tracker opened
        last_round = not self.following
        job_has_ended = False
        sent = 0
        offset = 0
        line = b""
        step_before = None
        for entry in _tail_log(self.run_dir / METRICS_FILE):
            if self.interrupted.is_set():
                return

            if entry is None:  # no new line
                self.check_folder()
                job = read_job(self.run_dir)
                has_outcome = job.get("exit_code") is not None
                should_open = job != told if has_outcome else not last_round
                if should_open and opened_for is None:
                    opened_for = job
                    yield None
                self.is_done = last_round
                has_new_settings = read_json(self.run_dir / CONFIG_FILE) != config
                if last_round or job_has_ended or has_new_settings:
                    return
                self.interrupted.wait(0.2)
                # These two count after one more round, which finds the records that the job wrote as it ended.
                last_round = not self.following
                job_has_ended = opened_for is not None and (job != opened_for or self.is_over(job))
                continue

            line_before = line
            number, line, checksum = entry
            if number == 1:
                self.check_folder()
                if offset:  # the log was rolled back
                    return
            offset += len(line)
            place = ledger.seek(len(checksum) * (number - 1))
            if ledger.read(len(checksum)) == checksum:
                continue
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"not done in {EXIT_WAIT_SECONDS} s; the next relay goes on from line {number}")
            if sent == self.portion and offset <= self.backlog_bytes:
                self.portion *= 4  # closing now keeps this much, even if the rest does not get through in time
                return

            record = parse_record(line)
            if record:
                if opened_for is None:
                    opened_for = read_job(self.run_dir)
                if step_before is None:
                    step_before = (parse_record(line_before) or {}).get("step")
                continues_step.set(step_before == record["step"])
                step_before = record["step"]
                yield self.with_full_sample_path(record)
                sent += 1
            else:
                _warn(f"skipped line {number} of {self.run_dir / METRICS_FILE}: it is damaged")
            ledger.seek(place)
            ledger.write(checksum)

    def with_full_sample_path(self, record: Record) -> Record:
        if (sample := record.pop("sample", None)) is not None:
            with suppress(OSError, TypeError, ValueError, RuntimeError):
                path = (self.run_dir / sample).resolve()
                if path.is_relative_to(self.run_dir) and path.is_file():
                    return {**record, "sample": str(path)}
            _warn(f"skipped the sample {sample!r}: it is not a file inside {self.run_dir}")
        return record


def relay_arguments(run_dir: Path, name: str) -> list[str]:
    return [os.path.abspath(log_utils.__file__), "relay", str(run_dir.resolve()), "--to", name]


def warn_undelivered(run_dir: Path, name: str, cause: str) -> None:
    command = shlex.join(["python", *relay_arguments(run_dir, name)])
    _warn(f"tracker {name} stopped ({cause}). No record is lost; deliver the rest with: {command}")
