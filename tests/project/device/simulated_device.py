"""Importing this gives torch an accelerator named `sim`. SIM_LIBRARY is the path of device.cpp, once built."""

import os
import types

import torch

torch.ops.load_library(os.environ["SIM_LIBRARY"])
torch.utils.rename_privateuse1_backend("sim")
generator = torch.ops.simulated.generator()
module = types.ModuleType("torch.sim")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    synchronize=lambda device=None: None,
    max_memory_allocated=lambda device=None: 2**30,
    _is_in_bad_fork=lambda: False,
    manual_seed=generator.manual_seed,
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda device=None: generator.get_state(),
    set_rng_state=lambda state, device=None: generator.set_state(state),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
)
torch._register_device_module("sim", module)
