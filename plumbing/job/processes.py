"""Joins the processes of a job, and ends them together and with one cause."""

import errno
import functools
import gc
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would pin the process group, whose threads then abort the exit

from log_utils import TrackerNotFoundError
from plumbing.job.console import fail, say_from_any_rank
from plumbing.job.ranks import RANK, WORLD_SIZE
from plumbing.job.workers import close_loaders, ignore_stop_signals, kill_loader_workers

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
PATH_ERRORS = (errno.ENAMETOOLONG, errno.EISDIR, errno.ELOOP)
TELLING_SECONDS = 10  # how long a rank that refuses waits for the others to hear of it


class Refusals:
    """Carries one rank's refusal at the start to all the others, whichever collective they are waiting in."""

    def __init__(self) -> None:
        self.store: dist.Store | None = None
        self.over = threading.Event()
        self.thread = threading.Thread(target=self.listen, daemon=True)

    def start(self, store: dist.Store) -> None:
        # A connection of its own, which no other wait can block.
        self.store = store.clone()  # type: ignore[attr-defined]
        self.thread.start()

    def end(self) -> None:
        self.over.set()
        if self.thread.is_alive():
            self.thread.join()

    def listen(self) -> None:
        assert self.store is not None
        with suppress(dist.DistError):  # the store's host has gone, which the main thread will find too
            while not self.over.wait(0.2):
                if self.store.check(["refusal"]):
                    self.spread(self.store.get("refusal").decode())
                    kill_loader_workers()
                    os._exit(1)

    def announce(self, message: str) -> bool:
        """True if the message has been printed."""
        if WORLD_SIZE == 1 or self.over.is_set():
            return False
        self.end()
        self.spread(message)
        return True

    def spread(self, message: str) -> None:
        print(message + "\n", end="", file=sys.stderr, flush=True)
        ignore_stop_signals_here()
        deadline = time.monotonic() + TELLING_SECONDS
        with suppress(dist.DistError, ValueError):
            store = self.store or meet(timedelta(seconds=TELLING_SECONDS))
            store.set("refusal", message)
            store.add("told", 1)
            while store.add("told", 0) < WORLD_SIZE and time.monotonic() < deadline:  # the store may end with us
                time.sleep(0.02)


def ignore_stop_signals_here() -> None:
    if threading.current_thread() is threading.main_thread():
        ignore_stop_signals()


refusals = Refusals()


def join_processes(device: torch.device, timeout: float) -> None:
    """Gradients travel by the device's backend. Votes and logs travel by gloo, and so never wait for a GPU."""
    if WORLD_SIZE == 1:
        warn_of_separate_tasks()
        return
    limit = timedelta(seconds=timeout + 30)  # after the watchdog, which explains more
    store = meet(limit)
    refusals.start(store)
    if RANK == 0:
        store.set("device", device.type)
    first = store.get("device").decode()  # through the store: NCCL would wait for a rank that has no GPU
    if first != device.type:
        fail(f"rank {RANK} is on {device.type} and rank 0 on {first}; check each node's GPU driver and --device")
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
        store=store,
        rank=RANK,
        world_size=WORLD_SIZE,
        timeout=limit,
        device_id=device if on_gpu else None,
    )
    calm_gloo()


def calm_gloo() -> None:
    """On Linux, keeps gloo's network thread from cutting in on a busy core, where it would spin and slow each vote."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def meet(limit: timedelta) -> dist.Store:
    store = next(dist.rendezvous("env://", timeout=limit))[0]
    store.delete_key("exception_dump")  # NCCL's flag from before a restart would abort this attempt too
    return dist.PrefixStore(name_attempt(store, limit), store)


def name_attempt(store: dist.Store, limit: timedelta) -> str:
    """A new name that all ranks share: each takes a ticket, and the live rank 0 answers it.

    torchrun's store outlives a restart, with dead ranks' addresses in it, and its restart count differs between nodes.
    """
    if RANK > 0:
        ticket = store.add("tickets", 1)
        name = store.get(f"ticket/{ticket}").decode()
        store.add(name, 1)
        return name
    name, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + limit.total_seconds()
    while store.add(name, 0) < WORLD_SIZE - 1 and time.monotonic() < deadline:
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"ticket/{answered}", name)
        time.sleep(0.01)
    return name


@functools.cache
def warn_of_separate_tasks() -> None:
    """srun and mpirun start several copies, but only torchrun makes one job of them."""
    names = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    if os.environ.get("SLURM_PROCID", "0") != "0":  # a batch script is task 0 of many, and yet alone
        names.append("SLURM_NTASKS")
    tasks = max(int(os.environ.get(name) or 1) for name in names)
    if tasks > 1 and "RANK" not in os.environ:
        say_from_any_rank(
            f"warning: these {tasks} tasks are {tasks} separate runs. For one run, use `torchrun --nproc-per-node "
            f"{tasks} train.py ...`, or on several nodes one task of torchrun on each, as examples/slurm.sh does."
        )


def explain(error: BaseException) -> str | None:
    """The short message for an error that needs no traceback."""
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, str) else None
    if isinstance(error, TrackerNotFoundError):
        return f"error: {error}"
    if not isinstance(error, (OSError, RuntimeError)):
        return None
    for cause in (error, error.__context__):  # torch.save hides an OSError behind its own
        if isinstance(cause, OSError) and cause.errno in DISK_ERRORS + PATH_ERRORS:
            return f"error: {cause}; make room or mend the path, then run again. Earlier checkpoints are whole."
    if "gloo/transport" not in str(error):
        return None
    if dist.is_initialized():
        return f"error: rank {RANK} lost touch with another rank, whose output has the cause"
    return f"error: rank {RANK} cannot reach the others ({error}); set GLOO_SOCKET_IFNAME to a shared network"


def launch(main: Callable[[], int]) -> int:
    """Runs main(), leaves the group in order, and shortens the errors that need no traceback."""
    try:
        code = main()
        if WORLD_SIZE > 1:
            ignore_stop_signals()  # torchrun signals the rest as soon as one rank exits non-zero
            dist.barrier()
            refusals.end()
            gc.collect()  # DDP, if it is caught in a cycle, would pin the group too
            dist.destroy_process_group()
        return code
    except (SystemExit, Exception) as error:
        message = explain(error)
        if message is None:
            raise
        raise SystemExit(1 if refusals.announce(message) else message) from None
    finally:
        refusals.end()
        close_loaders()
