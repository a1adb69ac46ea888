"""Forked readers. They are not a DataLoader's, inside which a stream would split itself a second time."""

import atexit
import multiprocessing.util
import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from plumbing.data.workers import start_worker
from plumbing.messages import fail

FORK = multiprocessing.get_context("fork")  # a stream and a collate function need not pickle
PROGRESS = b""  # in place of an item: the worker is on its way to its place, and has not hung
Work = Callable[[Callable[[], None]], Iterator[Any]]  # it is given a function to call at each bit of such progress


class Worker:
    """What `work` yields, made up to `ahead` items early in another process."""

    def __init__(self, work: Work, ahead: int, title: str) -> None:
        self.title = title
        self.results = FORK.Queue()
        self.room = FORK.Semaphore(ahead)
        self.process = FORK.Process(target=self.serve, args=(work,), daemon=True)
        multiprocessing.util.get_temp_dir()  # or the worker would make its own, and leave it behind when killed
        atexit.register(self.close)  # at exit, Python would send a SIGTERM that is ignored, and wait for ever
        self.process.start()

    def serve(self, work: Work) -> None:
        start_worker(0)
        torch.set_num_threads(1)
        watcher = threading.Thread(target=end_with_parent, daemon=True)
        watcher.start()
        try:
            for item in work(self.report_progress):
                self.send(item)
            self.send(None)
        except SystemExit as error:
            self.send(SystemExit(error.code))
        except Exception as error:
            self.send(RuntimeError(f"{error!r} in a worker of {self.title}\n{traceback.format_exc()}"))
        watcher.join()  # a tensor in shared memory can be received only while its sender lives

    def send(self, item: Any) -> None:
        self.room.acquire()
        self.results.put(bytes(ForkingPickler.dumps(item)))  # the queue itself would drop what it cannot pickle

    def report_progress(self) -> None:
        if self.room.acquire(block=False):
            self.results.put(PROGRESS)

    def receive(self, on_progress: Callable[[], None]) -> Any:
        """The next item, or None after the last."""
        while self.process.is_alive():
            with suppress(queue.Empty):
                message = self.results.get(timeout=1)
                item = None if message == PROGRESS else pickle.loads(message)
                self.room.release()  # only now: a worker that is busy again is slow to hand its shared memory over
                if message == PROGRESS:
                    on_progress()
                    continue
                if isinstance(item, BaseException):
                    raise item
                return item
        fail(
            f"a worker of {self.title} has ended with code {self.process.exitcode}; "
            "if memory ran out, use fewer --workers, and else --workers 0 may show more"
        )

    def close(self) -> None:
        if self.process.is_alive():
            self.process.kill()
            self.process.join()
        atexit.unregister(self.close)


def end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)
