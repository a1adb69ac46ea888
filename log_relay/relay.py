"""Feeds a run's log to one tracker."""

import math
import os
import shlex
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import log_utils
from log_relay.files import CONFIG_FILE, read_json, try_lock
from log_relay.jobs import is_over, read_job
from log_relay.ledger import Ledger
from log_relay.to_wandb import StartOver, TryAgain, wandb_destination
from log_relay.trackers import load_tracker
from log_utils import METRICS_FILE, Record, Sink, _warn

EXIT_WAIT_SECONDS = 20  # for trackers at the end of a job; torchrun allows 30 after a signal
EXIT_WARNED = 75  # of a relay that has said why it failed; sysexits' EX_TEMPFAIL
POLL_SECONDS = 0.2


@dataclass
class Relay:
    run_dir: Path
    name: str
    following: bool
    belongs_to_job: bool
    interrupted: threading.Event
    deadline: float = math.inf  # for the last record, so that there is time left to close the tracker
    folder: os.stat_result | None = None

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
            if not self.following or self.interrupted.wait(POLL_SECONDS):
                return
        self.folder = os.fstat(os.open(self.run_dir, os.O_RDONLY))  # left open, so that no later one gets its inode
        destination = wandb_destination() if self.name == "wandb" else self.name.replace(":", "-")
        path = self.run_dir / "relay" / f"{destination}.sent"
        path.parent.mkdir(exist_ok=True)
        while not try_lock(path.with_suffix(".lock")):
            if not self.belongs_to_job:
                raise RuntimeError("another relay is sending this run there; stop that one first")
            time.sleep(POLL_SECONDS)
        may_retry = True
        while True:
            try:
                return self.follow(Ledger(self.run_dir / METRICS_FILE, path))
            except TryAgain:
                if not may_retry or self.interrupted.is_set():
                    raise
                may_retry = False
            except StartOver as cause:
                path.unlink(missing_ok=True)
                path.with_stem(self.name).unlink(missing_ok=True)  # offline, the ledger of the server is as wrong
                _warn(f"{cause}; sending all records again, to a new run")

    def follow(self, ledger: Ledger) -> None:
        """Opens the tracker whenever there is news: a record, a job that runs, or how one ended."""
        while not self.interrupted.is_set():
            is_last_round = not self.following
            self.check_folder()
            job = read_job(self.run_dir)
            has_news = not is_last_round if job.get("exit_code") is None else job != ledger.outcome
            if has_news or any(ledger.unsent()):
                self.session(ledger, job)
            elif not is_last_round:
                self.interrupted.wait(POLL_SECONDS)
            if is_last_round:
                return

    def session(self, ledger: Ledger, job: Record) -> None:
        """Keeps the tracker open for one job and one config."""
        config = read_json(self.run_dir / CONFIG_FILE)
        failure = None
        with load_tracker(self.name)(self.run_dir, read_json(self.run_dir / CONFIG_FILE)) as sink:
            try:
                while True:
                    # Asked before sending, which then finds the records that the job wrote as it ended.
                    has_ended = not self.following or read_job(self.run_dir) != job or is_over(self.run_dir, job)
                    self.send(ledger, sink)
                    if has_ended or self.interrupted.wait(POLL_SECONDS):
                        break
                    if read_json(self.run_dir / CONFIG_FILE) != config:
                        break
            except Exception as error:  # what it took before this may yet be delivered
                failure = error
            self.check_folder()
            job = read_job(self.run_dir)  # before the tracker reads it, so that we never count a later one
        ledger.save({} if failure else job)  # only now: until a tracker has closed well, records may sit in its queue
        if failure:
            raise failure

    def send(self, ledger: Ledger, sink: Sink) -> None:
        self.check_folder()
        for record in ledger.unsent():
            self.check_folder()
            if self.interrupted.is_set():
                return
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"not done in {EXIT_WAIT_SECONDS} s, at line {ledger.count + 1}")
            sink(self.with_full_sample_path(record))

    def with_full_sample_path(self, record: Record) -> Record:
        if (sample := record.pop("sample", None)) is not None:
            with suppress(OSError, TypeError, ValueError, RuntimeError):
                path = (self.run_dir / sample).resolve()
                if path.is_relative_to(self.run_dir) and path.is_file():
                    return {**record, "sample": str(path)}
            _warn(f"skipped the sample {sample!r}: it is not a file inside {self.run_dir}")
        return record

    def has_lost_folder(self) -> bool:
        with suppress(OSError):
            return self.folder is not None and not os.path.samestat(self.folder, self.run_dir.stat())
        return True

    def check_folder(self) -> None:
        if self.has_lost_folder():  # what stands there now is another job's
            raise FileNotFoundError(self.run_dir)


def relay_arguments(run_dir: Path, name: str) -> list[str]:
    return [os.path.abspath(log_utils.__file__), "relay", str(run_dir.resolve()), "--to", name]


def warn_undelivered(run_dir: Path, name: str, cause: str) -> None:
    command = shlex.join(["python", *relay_arguments(run_dir, name)])
    _warn(f"tracker {name} stopped ({cause}). No record is lost; deliver the rest with: {command}")
