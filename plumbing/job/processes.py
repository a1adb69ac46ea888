"""Joins the processes of a job, and ends them together and with a short cause."""

import atexit
import errno
import gc
import os
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would pin the process group, whose threads then abort the exit

from log_relay import TrackerNotFoundError
from plumbing.job.console import fail, say_once
from plumbing.job.ranks import RANK, WORLD_SIZE
from plumbing.job.scope import Scope
from plumbing.job.workers import close_loaders, ignore_stop_signals

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
PATH_ERRORS = (errno.ENAMETOOLONG, errno.EISDIR, errno.ELOOP)


def join_processes(device: torch.device, timeout: float, refusal: str = "") -> None:
    """Gradients travel by the device's backend. Votes and logs travel by gloo, and so never wait for a device.

    A rank that has found no device comes with its refusal, or the others would wait for it.
    """
    if WORLD_SIZE == 1:
        warn_of_separate_tasks()
        return
    if dist.is_initialized():  # an earlier run in this process has ended with an error
        dist.destroy_process_group()
    limit = timedelta(seconds=timeout + 30)  # after the watchdog, which explains more
    store = meet(limit)
    store.set(f"device/{RANK}", refusal or device.type)  # through the store: NCCL would wait for a rank with no GPU
    kinds = [kind.decode() for kind in store.multi_get([f"device/{rank}" for rank in range(WORLD_SIZE)])]
    for rank, kind in enumerate(kinds):
        if kind.startswith("error: "):
            fail(f"on rank {rank}, {kind.removeprefix('error: ')}")
        if kind != kinds[0]:
            fail(f"rank {rank} is on {kind} and rank 0 on {kinds[0]}; check each node's GPU driver and --device")
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    dist.init_process_group(
        "gloo" if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}",
        store=store,
        rank=RANK,
        world_size=WORLD_SIZE,
        timeout=limit,
        device_id=None if backend == "gloo" else device,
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


def warn_of_separate_tasks() -> None:
    """srun and mpirun start several copies, but only torchrun makes one job of them."""
    names = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    if os.environ.get("SLURM_PROCID", "0") != "0":  # a batch script is task 0 of many, and yet alone
        names.append("SLURM_NTASKS")
    tasks = max(int(os.environ.get(name) or 1) for name in names)
    if tasks > 1 and "RANK" not in os.environ:
        say_once(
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


def end_scope(error: BaseException | None, ranks_agree: bool) -> None:
    """Closes the run's scope, leaves the group if the others will too, and shortens what needs no traceback."""
    scope = Scope.current
    try:
        close_loaders()
        if ranks_agree and dist.is_initialized() and WORLD_SIZE > 1:
            scope.leaving.callback(leave_group)
        with scope.leaving:
            scope.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
    finally:
        Scope.current = Scope()
    message = explain(error) if error else None
    if message:
        raise SystemExit(message) from None


def leave_group() -> None:
    dist.barrier()
    atexit.register(partial(release_group, [dist.group.WORLD]))
    dist.destroy_process_group()


def release_group(holder: list[Any]) -> None:
    """The caller's DDP pins the group for a while yet. Threads that outlived Python would abort the exit."""
    ignore_stop_signals()  # torchrun signals the rest as soon as one rank exits non-zero
    gc.collect()
    holder.clear()
