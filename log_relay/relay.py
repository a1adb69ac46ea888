"""Feeds a run's log to one tracker."""

import math
import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

import log_utils
from log_relay.files import is_in_place, read_json, try_lock
from log_relay.jobs import read_job
from log_relay.ledger import Ledger
from log_relay.to_wandb import wandb_destination
from log_relay.trackers import load_tracker
from log_utils import METRICS_FILE, Record, Sink, read_sample, warn

EXIT_WAIT_SECONDS = 20  # for trackers at the end of a job; torchrun allows 30 after a signal
EXIT_WARNED = 75  # of a relay that has said why it failed; sysexits' EX_TEMPFAIL
POLL_SECONDS = 0.2


@dataclass
class Relay:
    run_dir: Path
    name: str
    following: bool
    waits_for_other_relay: bool
    deadline: float = math.inf  # for the last record, so that there is time left to close the tracker

    def run(self) -> bool:
        try:
            self.deliver()
        except (Exception, SystemExit) as error:
            warn_undelivered(self.run_dir, self.name, f"{type(error).__name__}: {error}")
            return False
        return True

    def deliver(self) -> None:
        while not any((self.run_dir / file).exists() for file in ("config.json", METRICS_FILE)):
            if not self.following:
                return
            time.sleep(POLL_SECONDS)
        destination = wandb_destination() if self.name == "wandb" else self.name.replace(":", "-")
        path = self.run_dir / "relay" / f"{destination}.sent"
        path.parent.mkdir(exist_ok=True)
        with path.with_suffix(".lock").open("ab") as self.lock:
            while not try_lock(self.lock):
                if not self.waits_for_other_relay:
                    raise RuntimeError("another relay is sending this run there; stop that one first")
                time.sleep(POLL_SECONDS)
            try:
                self.follow(Ledger(self.run_dir / METRICS_FILE, path))
            except ConnectionError:  # a scheduler's signal to every process kills wandb's helper, so try once more
                self.follow(Ledger(self.run_dir / METRICS_FILE, path))

    def follow(self, ledger: Ledger) -> None:
        """Opens the tracker whenever there is news: a record, a job that runs, or how one ended."""
        while True:
            is_last_round = not self.following
            self.require_own_folder()
            job = read_job(self.run_dir)
            has_news = not is_last_round if job.get("exit_code") is None else job != ledger.outcome
            if has_news or any(ledger.unsent()):
                self.session(ledger, job)
            if is_last_round:
                return
            if self.following:
                time.sleep(POLL_SECONDS)

    def session(self, ledger: Ledger, job: Record) -> None:
        """Keeps the tracker open for one job and one config."""
        config = self.config()
        failure = None
        with load_tracker(self.name)(self.run_dir, self.config()) as sink:  # a copy, which the tracker may change
            try:
                while self.following and job.get("exit_code") is None and read_job(self.run_dir) == job:
                    self.send(ledger, sink)
                    time.sleep(POLL_SECONDS)
                    if self.config() != config:
                        break
                job = read_job(self.run_dir)  # before the last records, so that none is written after it
                self.send(ledger, sink)
            except Exception as error:  # what it took before this may yet be delivered
                failure = error
        self.require_own_folder()
        ledger.save({} if failure else job)  # only now: until a tracker has closed well, records may sit in its queue
        if failure:
            raise failure

    def send(self, ledger: Ledger, sink: Sink) -> None:
        for record in ledger.unsent():
            self.require_own_folder()
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"not done in time, at line {ledger.count + 1}")
            sample = record.pop("sample", None)
            full_path = read_sample(self.run_dir, sample, str) if sample else None
            sink({**record, "sample": full_path} if full_path else record)

    def require_own_folder(self) -> None:
        if not is_in_place(self.lock):
            raise FileNotFoundError(f"{self.run_dir} was removed or replaced")

    def config(self) -> Record:
        return read_json(self.run_dir / "config.json")


def relay_arguments(run_dir: Path, name: str) -> list[str]:
    return [os.path.abspath(log_utils.__file__), "relay", str(run_dir.resolve()), "--to", name]


def warn_undelivered(run_dir: Path, name: str, cause: str) -> None:
    command = shlex.join(["python", *relay_arguments(run_dir, name)])
    warn(f"tracker {name} stopped ({cause}). No record is lost; deliver the rest with: {command}")
