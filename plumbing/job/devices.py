"""Chooses this process's device, and the precision that suits it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

from plumbing.job.console import briefly, fail, say_from_any_rank

LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))


def pick_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if not match:
        fail(f"--device cannot be {name!r}; use auto, cpu, cuda or cuda:N")
    if not torch.cuda.is_available() and has_gpu():
        problem = f"this machine has a GPU that torch cannot use: {why_no_cuda()}"
        if name != "auto":
            fail(f"{problem}, or use --device cpu")
        if LOCAL_RANK == 0:
            say_from_any_rank(f"warning: {problem}. Training on the CPU; --device cpu says that you mean it.")
    if name == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(match[1] or 0) + LOCAL_RANK, torch.cuda.device_count()
    if index >= count:
        fail(f"--device {name} needs cuda:{index}, but there are {count} GPUs; use fewer processes, or --device cpu")
    torch.cuda.set_device(index)
    torch.cuda.init()  # seed_all seeds only a GPU that is ready
    torch.set_float32_matmul_precision("high")  # TF32
    return torch.device("cuda", index)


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
    if amp == "auto" and device.type == "cuda":
        amp = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(amp)
