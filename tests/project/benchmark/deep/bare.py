"""An ordinary loop with an EMA, validation and saves: `bare.py TRAINED_LAYERS FROZEN_LAYERS STEPS EVERY`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import data
import model

trained_layers, frozen_layers, steps, every = map(int, sys.argv[1:])
rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world_size > 1:
    dist.init_process_group("gloo")
train_set, val_set, info = data.build_datasets(data.DataConfig())
net = model.build_model(model.ModelConfig(trained_layers, frozen_layers), info)
ddp = torch.nn.parallel.DistributedDataParallel(net) if world_size > 1 else net
optimizer = model.build_optimizer(net, None, 1e-5, 0.01)
trained = {name: parameter.detach() for name, parameter in net.named_parameters() if parameter.requires_grad}
ema = {name: weight.clone() for name, weight in trained.items()}
loader = DataLoader(train_set, 8, sampler=DistributedSampler(train_set, world_size, rank))

for step, batch in zip(range(1, steps + 1), loader, strict=False):
    ddp(batch)["loss"].backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    torch._foreach_lerp_(list(ema.values()), list(trained.values()), 0.001)
    if step % every == 0 and rank == 0:
        with torch.no_grad():
            print(sum(torch.func.functional_call(net, ema, (batch,))["loss"] for batch in DataLoader(val_set, 8)))
        torch.save({"model": net.state_dict(), "ema": ema, "optimizer": optimizer.state_dict()}, "bare.pt")
if world_size > 1:
    dist.barrier()
    dist.destroy_process_group()
