"""Chooses this process's device, and the precision that suits it."""

import os
import shutil
import subprocess
from pathlib import Path

import torch

from plumbing.job.console import briefly, fail, say_from_any_rank
from plumbing.job.ranks import LOCAL_RANK
from plumbing.job.scope import Scope


def pick_device(name: str) -> torch.device:
    kind, _, first = name.partition(":")
    if kind in ("auto", "cuda") and not torch.cuda.is_available() and has_gpu():
        problem = f"this machine has a GPU that torch cannot use: {why_no_cuda()}"
        if kind == "cuda":
            fail(f"{problem}, or use --device cpu")
        say_on_each_node(f"warning: {problem}. Training on the CPU; --device cpu says that you mean it.")
    present = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
        if present and present.type != kind:
            say_on_each_node(f"training on {kind}; to use this machine's {present.type}, pass --device {present.type}")
    if kind == "cpu":
        return torch.device("cpu")
    if not present or present.type != kind or not (first or "0").isdecimal():
        choices = f", {present.type} or {present.type}:N" if present else ", as torch finds no accelerator here"
        fail(f"--device cannot be {name!r}; use auto or cpu{choices}")

    module = Scope.current.accelerator = torch.get_device_module(kind)
    index = int(first or 0) + LOCAL_RANK
    if index >= module.device_count():
        problem = f"--device {name} needs {kind}:{index}, but there are {module.device_count()} such devices"
        fail(f"{problem}; use fewer processes, or --device cpu")
    torch.accelerator.set_device_index(index)
    if kind == "cuda":
        torch.cuda.init()  # until then, each seeding would only be queued
        torch.set_float32_matmul_precision("high")  # TF32
    if hasattr(module, "reset_peak_memory_stats"):  # of an earlier run in this process
        module.reset_peak_memory_stats()
    return torch.device(kind, index)


def say_on_each_node(message: str) -> None:
    if LOCAL_RANK == 0:
        say_from_any_rank(message)


def has_gpu() -> bool:
    """Whether an NVIDIA driver shows, which it does even when it is too old for this torch."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(torch.cuda.device_count() or any(Path("/dev").glob("nvidia[0-9]*")) or nvidia_smi_lists_one())


def nvidia_smi_lists_one() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def why_no_cuda() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build"
    cause = "CUDA is not available"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = briefly(error)
    return f"{cause}; update the driver for CUDA {torch.version.cuda}, or install a torch built for this driver"


def amp_dtype(amp: str, device: torch.device) -> torch.dtype | None:
    """None stands for no autocast."""
    if amp == "auto" and device.type in ("cuda", "xpu"):
        amp = "bf16" if torch.get_device_module(device).is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(amp)
