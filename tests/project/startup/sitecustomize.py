"""Python runs this at the start of each process that a test launches."""

import atexit
import gc
import os

# Their short lives would go largely on collecting garbage among torch's imports.
gc.set_threshold(500_000)
atexit.register(gc.freeze)

# With too few GPUs, ranks share. NCCL allows that only between hosts, so each rank poses as one, on loopback.
if "RANK" in os.environ and (gpus := int(os.environ.get("TEST_GPUS", 0))):
    os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % gpus)
    if int(os.environ["WORLD_SIZE"]) > gpus:
        os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
