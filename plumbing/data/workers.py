"""Loader processes, which leave signals to the loop and never outlive it."""

import multiprocessing
import os
import signal
import threading
import typing
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from plumbing.job.signals import STOP_SIGNALS, signals_held


def in_workers(reader: Any, requests: Iterable[Any], workers: int) -> Generator[Any]:
    """Yields reader[request] for each request. Closing it ends the workers."""
    loader = DataLoader(
        reader,
        sampler=requests,
        batch_size=None,
        collate_fn=lambda loaded: loaded,
        num_workers=workers,
        worker_init_fn=start_worker,
        multiprocessing_context="fork",  # a collate function need not pickle
        generator=torch.Generator(),  # or it would draw from the global one
    )
    others = set(multiprocessing.active_children())
    own: set[Any] = set()
    try:
        with signals_held():  # one that cut this short would leave workers that nothing ends
            loaded = iter(loader)
            own = set(multiprocessing.active_children()) - others
        yield from loaded
    finally:
        with signals_held():
            for worker in own & set(multiprocessing.active_children()):
                os.kill(typing.cast(int, worker.pid), signal.SIGUSR2)


def start_worker(worker_id: int) -> None:
    """A signal to the whole job is for the loop, which ends its workers once it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    parent: Any = multiprocessing.parent_process()

    def end_with_the_parent() -> None:  # also in a read that hangs
        parent.join()
        os._exit(0)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
