"""One contender, in a copy of the template: `contenders.py NAME DEVICE [FLAGS OF train.py]`.

All do the same arithmetic on the same model and data: two micro-batches of 32 for each rank, clipping, fused AdamW
and an EMA. The bare loop neither logs nor seeds. With no REFEREE, it prints the time at its first update and ends.
"""

import itertools
import os
import runpy
import sys
import time
from contextlib import nullcontext
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, DistributedSampler

import data
import model

NAME, DEVICE, *FLAGS = sys.argv[1:]
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
ON_GPU = DEVICE == "cuda"
MICRO_BATCHES, MICRO_BATCH_SIZE = 2, 32
LR, EMA_DECAY = 1e-3, 0.999


def take_turns():
    """Pauses after each turn's steps, so that the contenders alternate and share the machine's moods."""
    referee = Client(os.environ["REFEREE"])
    steps_left = 1
    began = time.perf_counter()

    def after_step(*_):
        nonlocal steps_left, began
        steps_left -= 1
        if not steps_left:
            if ON_GPU:
                torch.cuda.synchronize()
            referee.send(time.perf_counter() - began)
            steps_left = referee.recv()
            if not steps_left:
                os._exit(0)
            began = time.perf_counter()

    register_optimizer_step_post_hook(after_step)


def end_at_the_first_step():
    def after_step(*_):
        print(time.time(), flush=True)
        os._exit(0)

    register_optimizer_step_post_hook(after_step)


def bare():
    if ON_GPU:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.set_float32_matmul_precision("high")
    if WORLD_SIZE > 1:
        from plumbing.job.processes import patient_threads

        with nullcontext() if ON_GPU else patient_threads():  # as in train.py
            dist.init_process_group("nccl" if ON_GPU else "gloo")
    dataset, _, info = data.build_datasets(data.DataConfig())
    order = {"sampler": DistributedSampler(dataset)} if WORLD_SIZE > 1 else {"shuffle": True}
    collate = data.build_collate(data.DataConfig(), info)
    loader = DataLoader(dataset, MICRO_BATCH_SIZE, collate_fn=collate, drop_last=True, pin_memory=ON_GPU, **order)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    net = model.build_model(model.ModelConfig(), info).to(DEVICE)
    ddp = torch.nn.parallel.DistributedDataParallel(net) if WORLD_SIZE > 1 else net
    optimizer = model.build_optimizer(net, model.ModelConfig(), LR, 0.01)
    parameters = list(net.parameters())
    weights = [parameter.detach() for parameter in parameters]
    averages = [weight.clone() for weight in weights]
    half_type = torch.bfloat16 if ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    while True:
        for remaining in reversed(range(MICRO_BATCHES)):
            batch = next(batches)
            if ON_GPU:
                batch = tree_map(lambda tensor: tensor.cuda(non_blocking=True), batch)
            with ddp.no_sync() if remaining and WORLD_SIZE > 1 else nullcontext():
                with torch.autocast("cuda", half_type) if ON_GPU else nullcontext():
                    loss = ddp(batch)["loss"]
                (loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        del loss  # as in train.py; one that outlives its step changes what malloc gives back
        torch._foreach_lerp_(averages, weights, 1 - EMA_DECAY)


def template():
    flags = f"--batch-size {MICRO_BATCH_SIZE * MICRO_BATCHES * WORLD_SIZE} --micro-batch-size {MICRO_BATCH_SIZE}"
    flags += f" --steps {10**8} --lr {LR} --warmup-steps 0 --log-every 10 --eval-every 0 --save-every 0"
    sys.argv = ["train.py", *flags.split(), "--device", DEVICE, "--out-dir", "run", *FLAGS]
    runpy.run_path("train.py", run_name="__main__")


if __name__ == "__main__":
    if "REFEREE" in os.environ:
        take_turns()
    else:
        end_at_the_first_step()
    if NAME == "bare":
        bare()
    else:
        template()
