"""Loader workers: starting them, waiting for them, and leaving none behind."""

import faulthandler
import multiprocessing
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
SHOW_STACK = signal.SIGUSR2
LOADERS: list[DataLoader] = []  # for close_loaders


def ignore_stop_signals(worker_id: int = 0) -> None:
    """A loader worker's death would raise an error in the middle of the last save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def start_worker(worker_id: int) -> None:
    ignore_stop_signals()
    faulthandler.register(SHOW_STACK, file=2, all_threads=False)


def as_it_is(item: Any) -> Any:
    return item


def make_loader(reader: Any, requests: Iterable[Any] | None, workers: int, pin: bool, **options: Any) -> DataLoader:
    """A loader of whole micro-batches, which `reader` has collated already."""
    loader = DataLoader(
        reader,
        sampler=requests,
        batch_size=None,
        collate_fn=as_it_is,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=start_worker,
        multiprocessing_context="fork" if workers else None,  # a collate function need not pickle
        pin_memory=pin and workers > 0,
        generator=torch.Generator(),  # or it would draw from the global one
        **options,
    )
    LOADERS.append(loader)
    return loader


class Feed:
    """What workers have loaded. Waiting yields None twice a second, so that the caller can give up."""

    def __init__(self, reader: Any, requests: Iterable[Any] | None, workers: int, pin: bool, ahead: int = 2) -> None:
        self.loaded = iter(make_loader(reader, requests, workers, pin, timeout=0.5, prefetch_factor=max(2, ahead)))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self.loaded)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise
        return None


def loader_workers() -> list[Any]:
    return [child for child in multiprocessing.active_children() if child.daemon]


def show_worker_stacks() -> None:
    for worker in loader_workers():
        with suppress(OSError):
            os.write(2, f"loader worker {worker.pid} is here:\n".encode())
            os.kill(worker.pid, SHOW_STACK)
            time.sleep(0.05)  # so that the stacks do not mix


def close_loaders() -> None:
    """Left to the garbage collector or to the exit, torch would wait five seconds for each worker."""
    for loader in LOADERS:
        iterator = getattr(loader, "_iterator", None)
        if iterator is not None:
            iterator._shutdown_workers()


def kill_loader_workers() -> None:
    """For those that are stuck: Python's exit would send them SIGTERM, which they ignore, and then wait forever."""
    with suppress(ValueError):  # only the main thread may, and only it would run torch's handler
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in loader_workers():
        for pid in [worker.pid, *descendants(worker.pid)]:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def descendants(pid: int) -> list[int]:
    """Such as a decoder that a worker is waiting for. Only Linux tells."""
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n".encode() in status.read_bytes():
                children.append(int(status.parent.name))
    return children + [later for child in children for later in descendants(child)]
