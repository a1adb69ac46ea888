"""Loader workers: starting them, waiting for them, and leaving none behind."""

import atexit
import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import signal_handling

from plumbing.job.console import fail
from plumbing.job.nested import map_leaves, pinned
from plumbing.job.ranks import RANK
from plumbing.job.scope import Scope

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
SHOW_STACK = signal.SIGUSR2
LEAVING_SECONDS = 1  # for workers to end by themselves


def ignore_stop_signals(worker_id: int = 0) -> None:
    """A signal to the whole job is for the loop, which ends its workers once it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def start_worker(worker_id: int) -> None:
    ignore_stop_signals()
    faulthandler.register(SHOW_STACK, file=2, all_threads=False)
    Scope.current.accelerator = None  # a forked process must not touch it


class Parcel(NamedTuple):
    """What a worker sends: its result, or the refusal that it would otherwise die of."""

    content: Any = None
    refusal: str = ""

    def pin_memory(self) -> "Parcel":
        """torch's own way fails on an expanded tensor."""
        return self._replace(content=map_leaves(pinned, self.content))


class Answering:
    def __init__(self, reader: Any) -> None:
        self.reader = reader

    def __getitem__(self, request: Any) -> Parcel:
        try:
            return Parcel(self.reader[request])
        except SystemExit as error:
            return Parcel(refusal=str(error))


class Generating(IterableDataset):
    def __init__(self, work: Callable[[], Iterable[Any]]) -> None:
        self.work = work

    def __iter__(self) -> Iterator[Parcel]:
        try:
            yield from map(Parcel, self.work())
        except SystemExit as error:
            yield Parcel(refusal=str(error))


def make_loader(reader: Any, requests: Iterable[Any] | None, workers: int, pin: bool, **options: Any) -> DataLoader:
    """A loader of whole micro-batches, which `reader` has collated already."""
    loader = DataLoader(
        reader,
        sampler=requests,
        batch_size=None,
        collate_fn=lambda item: item,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=start_worker,
        multiprocessing_context="fork" if workers else None,  # a collate function need not pickle
        pin_memory=pin and workers > 0,
        generator=torch.Generator(),  # or it would draw from the global one
        **options,
    )
    Scope.current.loaders.append(loader)
    return loader


class Feed:
    """What workers give for `source[request]`; with no requests, what one worker's call of `source()` yields.

    Waiting yields None twice a second, so that the caller can give up.
    """

    def __init__(
        self, title: str, source: Any, requests: Any = None, workers: int = 1, pin: bool = False, ahead: int = 2
    ) -> None:
        self.title = title  # of the data, for messages
        reader = Generating(source) if requests is None else Answering(source)
        self.loader = make_loader(reader, requests, workers, pin, timeout=0.5, prefetch_factor=max(2, ahead))
        # torch would install a handler that raises at a worker's death wherever the loop is, and so lose the step.
        had_handler, signal_handling._SIGCHLD_handler_set = signal_handling._SIGCHLD_handler_set, True
        self.loaded: Any = iter(self.loader)
        signal_handling._SIGCHLD_handler_set = had_handler

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            parcel = next(self.loaded)
        except (RuntimeError, EOFError, OSError) as error:
            is_waiting = str(error).startswith("DataLoader timed out")
            if not is_waiting:
                time.sleep(0.5)  # a dying worker's pipes break before its exit code shows
            self.check_alive()
            if not is_waiting:
                raise
            return None
        if parcel.refusal:
            raise SystemExit(parcel.refusal)
        return parcel.content

    def check_alive(self) -> None:
        for number, worker in enumerate(self.loaded._workers):
            if worker.exitcode:
                who = f"rank {RANK}'s loader worker {number} (pid {worker.pid}) for {self.title}"
                how = f"exited with code {worker.exitcode}"
                if worker.exitcode < 0:
                    how = f"was killed by {signal.Signals(-worker.exitcode).name}"
                if worker.exitcode in (-signal.SIGKILL, -signal.SIGBUS):
                    fail(f"{who} {how}, most likely for lack of memory or of room in /dev/shm; use fewer --workers")
                fail(f"{who} {how}, most likely in a library that reads the data; --workers 0 may show more")
        if hasattr(self.loaded, "_pin_memory_thread") and not self.loaded._pin_memory_thread.is_alive():
            fail(f"the thread that pins the batches of {self.title} has died of the error above; try --workers 0")

    def close(self) -> None:
        close_loaders([self.loader])


def where_it_is_read(title: str, workers: int, fn: Callable[[], Any], seconds: float = math.inf) -> Any:
    """Calls `fn` in a worker of its own, if there are any: what this process opened, later workers would share.

    None if the worker takes more than `seconds`.
    """
    if not workers:
        return fn()
    with closing(Feed(title, lambda: [[fn()]])) as feed:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for result in next(feed) or []:
                return result
    return None


def loader_workers(loaders: list[Any] | None = None) -> list[Any]:
    loaders = Scope.current.loaders if loaders is None else loaders
    return [worker for loader in loaders for worker in getattr(loader._iterator, "_workers", [])]


def show_worker_stacks() -> None:
    for worker in loader_workers():
        if worker.is_alive():
            with suppress(OSError):
                os.write(2, f"loader worker {worker.pid} is here:\n".encode())
                os.kill(worker.pid, SHOW_STACK)
                time.sleep(0.05)  # so that the stacks do not mix


def close_loaders(loaders: list[Any] | None = None) -> None:
    """All of the run's, unless given. torch alone would wait ten seconds for each worker that is stuck."""
    known = Scope.current.loaders
    loaders = list(known) if loaders is None else loaders
    impatience = threading.Timer(LEAVING_SECONDS, kill_loader_workers, [loaders])
    impatience.daemon = True
    if any(worker.is_alive() for worker in loader_workers(loaders)):  # no thread can start while Python exits
        impatience.start()
    for loader in loaders:
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()
            if hasattr(loader._iterator, "_clean_up_worker"):  # through which torch 2.11 keeps each worker's pipes open
                atexit.unregister(loader._iterator._clean_up_worker)
    impatience.cancel()
    known[:] = [loader for loader in known if loader not in loaders]


def kill_loader_workers(loaders: list[Any] | None = None) -> None:
    for loader in Scope.current.loaders if loaders is None else loaders:
        if getattr(loader._iterator, "_worker_pids_set", False):  # so that no handler of torch's raises
            loader._iterator._worker_pids_set = False
            signal_handling._remove_worker_pids(id(loader._iterator))
    for worker in loader_workers(loaders):
        for pid in [worker.pid, *descendants(worker.pid)] if worker.is_alive() else []:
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
