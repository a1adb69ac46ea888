"""The part of a record that tells where the run is and how fast it goes."""

import time

import torch

from log_utils import Max, Record, reduce_log
from plumbing.data.batches import Batches
from plumbing.job.console import say_once

LARGE_WAIT = 0.25  # of the time
SETTLING_SECONDS = 5  # before which a wait may be the workers' start


def peak_memory(device: torch.device) -> Record:
    peak = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return {"perf/peak_gpu_gib": Max(peak() / 2**30)} if peak else {}


class Meter:
    def __init__(self, batches: Batches) -> None:
        self.batches, self.cfg = batches, batches.run.cfg
        self.total_seconds = self.total_wait = 0.0
        self.has_advised = False
        self.restart()

    def restart(self) -> None:
        self.began, self.examples_before = time.perf_counter(), self.batches.examples
        self.batches.waited = 0.0

    def read(self, step: int) -> Record:
        """Since the last restart. A collective, whose result is the same on every rank."""
        mine = {"time": time.time(), "seconds": time.perf_counter() - self.began, "waited": self.batches.waited}
        means = reduce_log(mine | peak_memory(self.batches.run.device))
        seconds, waited = means.pop("seconds"), means.pop("waited")
        self.advise(seconds, waited)
        record: Record = {"step": step, "time": means.pop("time")}
        epoch = self.batches.epoch()
        if epoch is not None:
            record["epoch"] = epoch
        record["perf/seconds"] = seconds
        record["perf/examples_per_second"] = (self.batches.examples - self.examples_before) / seconds
        record["perf/data_wait_fraction"] = waited / seconds
        return record | means

    def advise(self, seconds: float, waited: float) -> None:
        self.total_seconds += seconds
        self.total_wait += waited
        share = self.total_wait / self.total_seconds
        if self.total_seconds > SETTLING_SECONDS and share > LARGE_WAIT and not self.has_advised:
            self.has_advised = True
            workers = max(4, 2 * self.cfg.workers)
            say_once(f"the loop waits for data {share:.0%} of the time; with cores to spare, pass --workers {workers}")
