"""Gives each process its device, and joins the processes into one job."""

import gc
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta

import torch.distributed as dist
import torch.distributed.nn  # imported later, it would pin the process group, whose threads then abort the exit

from log_utils import Record
from plumbing.job.restarts import may_restart, name_attempt
from plumbing.messages import require
from plumbing.ranks import RANK, WORLD_SIZE, gather


def pick_device(name: str) -> str:
    """Makes this process's device the current one, and returns its type."""
    kind, _, first = name.partition(":")
    if name == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cpu":
        return kind
    present = torch.accelerator.current_accelerator(check_available=True)
    choices = f"auto, cpu or {present.type}" if present else "auto or cpu, as torch finds no accelerator here"
    require(
        present and present.type == kind and (first or "0").isdecimal(), f"--device cannot be {name!r}; use {choices}"
    )
    index = int(first or 0) + int(os.environ.get("LOCAL_RANK", 0))
    module = torch.get_device_module(kind)
    require(index < module.device_count(), f"there is no {kind}:{index}; use fewer processes, or --device cpu")
    torch.accelerator.set_device_index(index)
    if kind == "cuda":
        torch.cuda.reset_peak_memory_stats()  # it starts CUDA too, before which each seeding would only be queued
        torch.set_float32_matmul_precision("high")  # TF32
    return kind


@contextmanager
def join_processes(device: str, timeout: float) -> Iterator[None]:
    """Inside, collectives work. After an error the group stays, since the other ranks may never come to end it."""
    with suppress(ValueError, OSError):  # each tensor from a loader worker holds a file open
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    require_launcher()
    if WORLD_SIZE > 1:
        start_group(device, timeout)
    yield
    if WORLD_SIZE > 1:
        gather(None)  # torchrun ends the other ranks as soon as one has left with an error
        gc.collect()  # while DDP holds the group, its threads live on, and may abort the exit
        dist.destroy_process_group()


def require_launcher() -> None:
    """Stop notices a parent that dies, but not one that was dead before Python had got that far."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timeout=5).close()
        except OSError as error:
            require(not isinstance(error, ConnectionRefusedError), "torchrun has ended, so this process ends too")


def start_group(device: str, timeout: float) -> None:
    """Gradients travel by the device's backend. Votes and logs travel by gloo, and so never wait for a device."""
    if dist.is_initialized():  # an earlier run in this process has ended with an error
        dist.destroy_process_group()
    limit = timedelta(seconds=timeout + 30)  # until our own watch takes over
    store = next(dist.rendezvous("env://", timeout=limit))[0]
    store.delete_key("exception_dump")  # NCCL's flag from before a restart would abort this attempt too
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store outlives a restart, with dead ranks' addresses
    attempt = f"{restarts}/{store.add(f'joins/{restarts}/{RANK}', 1)}"
    if may_restart() and os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
        attempt = name_attempt(store, limit)
    store = dist.PrefixStore(attempt, store)
    store.set(f"device/{RANK}", device)  # through the store: NCCL would wait for a rank with no GPU
    devices = [kind.decode() for kind in store.multi_get([f"device/{rank}" for rank in range(WORLD_SIZE)])]
    require(len(set(devices)) == 1, f"the ranks are on {', '.join(devices)}; check each node's driver and --device")
    backend = dist.Backend.default_device_backend_map.get(device, "gloo")
    options: Record = {"backend": "gloo"}
    if backend != "gloo":
        options["backend"] = f"cpu:gloo,{device}:{backend}"
        options["device_id"] = torch.device(device, torch.accelerator.current_device_index())
    with patient_threads() if device == "cpu" else nullcontext():
        dist.init_process_group(store=store, rank=RANK, world_size=WORLD_SIZE, timeout=limit, **options)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start inside do not cut in on a busy core. gloo's would, only to spin there."""
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):  # only Linux has it
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undo.callback(os.sched_setscheduler, 0, *before)
        yield
