"""One contender of the benchmark: `contenders.py NAME DEVICE TASK`, in a copy of the template.

All do the same arithmetic on the same model and data: two micro-batches of 32 for each rank, clipping,
fused AdamW and a foreach EMA. The peers have logging, progress bars and checkpoints switched off.
The gpt task is compiled, and has micro-batches of 12. With no REFEREE, it prints the time at its first step and ends.
"""

import functools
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
from torch.utils.data import DataLoader, DistributedSampler

import data
import model

NAME, DEVICE, TASK = sys.argv[1:]
WORLD_SIZE, LOCAL_RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
ACCUMULATE, LR, DECAY, ENDLESS = 2, 1e-3, 0.999, 10**8
MICRO_BATCH = 12 if TASK == "gpt" else 32
IS_COMPILED = TASK == "gpt"
ON_GPU = DEVICE == "cuda"
READY_BATCHES = 16


def take_turns():
    """Pauses after each turn's steps, so that the contenders alternate and share the machine's moods."""
    referee, steps_left, began = Client(os.environ["REFEREE"]), 1, time.perf_counter()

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


def make_batches_ready():
    """Changes data.py, so that a micro-batch costs one look-up in a list that is on the device."""
    dataset, _, info = data.build_datasets(data.DataConfig())
    collate = data.build_collate(data.DataConfig(), info)
    ready = []
    for first in range(0, READY_BATCHES * MICRO_BATCH, MICRO_BATCH):
        batch = collate([dataset[index] for index in range(first, first + MICRO_BATCH)])
        ready.append({key: value.to(DEVICE) for key, value in batch.items()})
    data.build_datasets = lambda config: (range(len(dataset)), [], info)
    data.build_collate = lambda config, info: lambda indices: ready[indices[0] % READY_BATCHES]


def build(shard):
    dataset, _, info = data.build_datasets(data.DataConfig())
    sampler = DistributedSampler(dataset) if shard else None
    collate = data.build_collate(data.DataConfig(), info)
    pin = ON_GPU and TASK != "ready"
    loader = DataLoader(dataset, MICRO_BATCH, not shard, sampler, collate_fn=collate, drop_last=True, pin_memory=pin)
    network = model.build_model(model.ModelConfig(), info)
    return loader, network.to(f"cuda:{LOCAL_RANK}" if ON_GPU else "cpu")


def make_optimizer(network):
    return model.build_optimizer(network, model.ModelConfig(), LR, 0.01)


def make_ema(network):
    live = [p.detach() for p in network.parameters()]
    averages = [p.clone() for p in live]
    return lambda: torch._foreach_lerp_(averages, live, 1 - DECAY)


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def bare():
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if ON_GPU else "gloo")
    loader, network = build(shard=WORLD_SIZE > 1)
    net = torch.compile(network) if IS_COMPILED else network
    ddp = torch.nn.parallel.DistributedDataParallel(net) if WORLD_SIZE > 1 else net
    optimizer, update_ema, parameters = make_optimizer(network), make_ema(network), list(network.parameters())
    batches = endless(loader)
    while True:
        for remaining in reversed(range(ACCUMULATE)):
            batch = next(batches)
            if ON_GPU:
                batch = torch.utils._pytree.tree_map(lambda t: t.cuda(non_blocking=True), batch)
            with ddp.no_sync() if remaining and WORLD_SIZE > 1 else nullcontext():
                with torch.autocast("cuda", torch.bfloat16) if ON_GPU else nullcontext():
                    loss = ddp(batch)["loss"]
                (loss / ACCUMULATE).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        update_ema()


def script(name, *more_flags):
    flags = f"--steps {ENDLESS} --batch-size {MICRO_BATCH * ACCUMULATE * WORLD_SIZE} --micro-batch-size {MICRO_BATCH}"
    flags += f" --lr {LR} --warmup-steps 0 --log-every 10 --eval-every 0 --save-every 0 --device {DEVICE}"
    flags += f" --out-dir {NAME}_run --compile {IS_COMPILED}"
    sys.argv = [f"{name}.py", *flags.split(), *more_flags]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def template():
    script("train")


def minimal():
    script("train_minimal")


def graphs():
    script("train", "--cuda-graphs")


def accelerate():
    from accelerate import Accelerator

    precision = "bf16" if ON_GPU else "no"
    accelerator = Accelerator(cpu=not ON_GPU, gradient_accumulation_steps=ACCUMULATE, mixed_precision=precision)
    assert accelerator.num_processes == WORLD_SIZE
    loader, network = build(shard=False)
    update_ema, parameters = make_ema(network), list(network.parameters())
    network, optimizer, loader = accelerator.prepare(network, make_optimizer(network), loader)
    for batch in endless(loader):
        with accelerator.accumulate(network):
            accelerator.backward(network(batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                update_ema()


def lightning():
    from lightning import LightningModule, Trainer

    loader, network = build(shard=False)

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def configure_optimizers(self):
            self.update_ema = make_ema(network)
            return make_optimizer(network)

        def training_step(self, batch):
            return network(batch)["loss"]

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            self.update_ema()

    Trainer(
        accelerator=DEVICE,
        devices=WORLD_SIZE,
        strategy="ddp" if WORLD_SIZE > 1 else "auto",
        precision="bf16-mixed" if ON_GPU else "32-true",
        max_steps=ENDLESS,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=1.0,
        barebones=True,
    ).fit(Module(), loader)


if __name__ == "__main__":
    if ON_GPU:
        torch.cuda.set_device(LOCAL_RANK)
        torch.set_float32_matmul_precision("high")
    if TASK == "ready":
        make_batches_ready()
    if os.environ.get("TINY"):  # nobody waits for a CPU's kernels to be built
        torch.compile = functools.partial(torch.compile, backend="eager")
    if "REFEREE" in os.environ:
        take_turns()
    else:
        end_at_the_first_step()
    globals()[NAME]()
