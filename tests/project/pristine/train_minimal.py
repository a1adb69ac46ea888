"""The whole training loop, for model.py and data.py. Run it with python or torchrun; the same --out-dir resumes."""

import argparse
import ast
import copy
import json
import os
import random
import time
from contextlib import nullcontext
from dataclasses import MISSING, asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
import torch.distributed.nn  # all of torch, and a part that at times aborts the exit if it is imported later
from tqdm import tqdm

from data import DataConfig, build_collate, build_datasets
from log_utils import Mean, Record, Statistic, accum_log, compose, jsonl_sink, make_log_fn, maybe_transform, reduce_log
from model import ModelConfig, build_model, build_optimizer, save_sample

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
MAY_CHANGE = {"out_dir", "steps", "micro_batch_size", "log_every", "eval_every", "save_every", "trackers", "device"}


@dataclass
class TrainConfig:
    out_dir: str = ""  # the run's folder, resumed if it has a checkpoint; empty: a new one under runs/
    steps: int = 1500  # optimizer steps in all
    batch_size: int = 64  # examples in one step, over all processes
    micro_batch_size: int | None = None  # most examples in one forward pass; None: one process's share of the batch
    lr: float = 3e-3  # peak learning rate
    warmup_steps: int = 50  # steps of linear warm-up
    decay_fraction: float = 0.2  # the last part of the steps, over which the rate falls linearly
    weight_decay: float = 0.01  # passed to build_optimizer
    max_grad_norm: float = 1.0  # clip the gradient to this norm; 0: off
    ema_decay: float = 0.999  # of the averaged weights, which are the ones validated and sampled; 0: off
    amp: Literal["auto", "off", "bf16", "fp16"] = "auto"  # auto: bf16 on CUDA, else off
    compile: bool = False  # train through torch.compile
    seed: int = 0  # decides the first weights, the data order and every random draw
    log_every: int = 50  # steps between records; 0: only when evaluating or saving
    eval_every: int = 500  # steps between validations and samples; 0: only at the end
    save_every: int = 500  # steps between checkpoints; 0: only at the end
    trackers: Literal["none", "wandb"] = "none"
    device: str = "auto"  # cpu, cuda, mps, xpu and so on; auto: cuda if there is one


def read_flags(argv: list[str] | None, *classes: Any) -> list[Any]:
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS, conflict_handler="resolve", allow_abbrev=False)
    needed = {f.name for cls in classes for f in fields(cls) if f.default is MISSING and f.default_factory is MISSING}
    for cls in classes:
        for name, kind in get_type_hints(cls).items():
            kind = get_args(kind)[0] if type(None) in get_args(kind) else kind  # `int | None` is read as an int
            read = kind if kind in (int, float, str, Path) else ast.literal_eval
            how: Record = {"choices": get_args(kind)} if get_origin(kind) is Literal else {"type": read}
            how |= {"type": lambda text: json.loads(text.lower()), "nargs": "?", "const": True} if kind is bool else {}
            parser.add_argument("--" + name.replace("_", "-"), required=name in needed, **how)
    given = vars(parser.parse_args(argv))
    return [cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given}) for cls in classes]


def require(condition: Any, advice: str) -> None:
    if not condition:
        raise SystemExit(f"error: {advice}")


def seed_all(cfg: TrainConfig, number: int) -> None:
    seed = (cfg.seed * 0x9E3779B1 + number) % 2**32  # callers count places in the run, so the rank never matters
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is a hundred times slower
    if cfg.device != "cpu":
        torch.get_device_module(cfg.device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed ^ 2**31)  # with torch's seed, numpy would draw torch's bits


def lr_factor(cfg: TrainConfig, step: int) -> float:
    decay = (cfg.steps - step + 1) / max(cfg.decay_fraction * cfg.steps, 1)
    return min(step / max(cfg.warmup_steps, 1), 1.0, decay)  # warm-up, plateau and decay, for steps counted from 1


def forward(cfg: TrainConfig, net: Any, batch: Any, size: int, split: str) -> tuple[torch.Tensor, Any, Record]:
    uses_amp = cfg.device.startswith("cuda") if cfg.amp == "auto" else cfg.amp != "off"
    with torch.autocast(cfg.device, torch.half if cfg.amp == "fp16" else torch.bfloat16) if uses_amp else nullcontext():
        output = dict(net(batch))
    weight = output.pop("weight", size)  # the count that the loss is a mean over, such as tokens
    numbers = {k: v for k, v in output.items() if hasattr(v, "__float__") and (k == "loss" or not np.ndim(v))}
    metrics = {f"{split}/{k}": v if isinstance(v, Statistic) else Mean(v, weight) for k, v in numbers.items()}
    return output["loss"], weight, metrics


class EMA:
    def __init__(self, model: torch.nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        tensors = {k: w for k, w in model.state_dict(keep_vars=True).items() if isinstance(w, torch.Tensor)}
        self.live = {k: w for k, w in tensors.items() if w.requires_grad or k.endswith(("running_mean", "running_var"))}
        self.averages = {name: weight.detach().float().clone() for name, weight in self.live.items()}

    def update(self, step: int) -> None:
        decay = min(self.decay, step / (step + 9))  # so that the random first weights fade fast
        torch._foreach_lerp_(list(self.averages.values()), [w.detach().float() for w in self.live.values()], 1 - decay)

    def state_dict(self) -> Record:
        return self.model.state_dict() | self.averages

    def load_state_dict(self, weights: Record) -> None:
        self.averages = {name: average.copy_(weights[name]) for name, average in self.averages.items()}


def main(argv: list[str] | None = None) -> None:
    cfg, model_cfg, data_cfg = read_flags(argv, TrainConfig, ModelConfig, DataConfig)
    cfg.out_dir = cfg.out_dir or time.strftime(f"runs/%Y%m%d_%H%M%S_{os.getpid()}")
    cfg.micro_batch_size = cfg.micro_batch_size or int(np.ceil(cfg.batch_size / WORLD_SIZE))
    starts = range(0, cfg.batch_size, cfg.micro_batch_size)[RANK::WORLD_SIZE]  # of this rank's micro-batches in a batch
    require(starts, f"each of the {WORLD_SIZE} processes needs a micro-batch; lower --micro-batch-size")
    if cfg.device == "auto" and torch.accelerator.is_available() and not torch.cuda.is_available():
        print(f"training on the CPU; --device {torch.accelerator.current_accelerator()} would use the accelerator")
    cfg.device = cfg.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
    if cfg.device != "cpu":
        torch.accelerator.set_device_index(torch.device(cfg.device).index or int(os.environ.get("LOCAL_RANK", 0)))
    if WORLD_SIZE > 1 and not torch.distributed.is_initialized():
        torch.distributed.init_process_group(torch.distributed.get_default_backend_for_device(cfg.device))

    seed_all(cfg, -2)  # setup and validation count down from -1, and training up from 0
    train_set, val_set, info = build_datasets(data_cfg)
    val_set = [] if val_set is None else val_set
    for dataset in train_set, val_set:
        is_plain = hasattr(dataset, "__len__") and not isinstance(dataset, (torch.utils.data.IterableDataset, dict))
        require(is_plain and not {"set_epoch", "set_step"} & {*dir(dataset)}, "this kind of dataset needs train.py")
    collate = build_collate(data_cfg, info)
    shuffled = lru_cache(2)(lambda epoch: np.random.default_rng([cfg.seed, epoch]).permutation(len(train_set)).tolist())

    def load(dataset: Any, indices: Any, seed: int) -> Any:
        seed_all(cfg, seed)  # for the augmentation, and for the forward pass that follows
        batch = collate([dataset[index] for index in indices])
        return torch.utils._pytree.tree_map(lambda part: part.to(cfg.device) if hasattr(part, "to") else part, batch)

    seed_all(cfg, -1)
    model = build_model(model_cfg, info).to(cfg.device)
    norms = [module for module in model.modules() if hasattr(module, "running_mean") and not module.training]
    frozen_norms = torch.nn.ModuleList(norm for norm in norms if not any(p.requires_grad for p in norm.parameters()))
    parameters = list(model.train().parameters())
    net: Any = torch.compile(model) if cfg.compile else model
    ddp = torch.nn.parallel.DistributedDataParallel(net) if WORLD_SIZE > 1 else net
    optimizer = build_optimizer(model, model_cfg, cfg.lr, cfg.weight_decay)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    ema = EMA(model, cfg.ema_decay)
    scaler = torch.amp.GradScaler(cfg.device, init_scale=2.0**10, enabled=cfg.amp == "fp16")
    state: Record = {"model": model, "ema": ema, "optimizer": optimizer, "scaler": scaler}  # only these objects resume

    config = {"train": asdict(cfg), "model": asdict(model_cfg), "data": asdict(data_cfg)}
    header: Record = {"script": "train_minimal.py", "config": json.loads(json.dumps(config, default=str)), "info": info}
    newest = max(Path(cfg.out_dir).glob("checkpoints/step_*.pt"), default=None)
    saved: Record = torch.load(newest, "cpu", weights_only=True) if newest else header | {"step": 0, "log_bytes": 0}
    require("script" in saved and not Path(cfg.out_dir, "config.json").exists(), "--out-dir is train.py's; use another")
    changed = {k for part in config for k, v in header["config"][part].items() if v != saved["config"][part].get(k)}
    require(changed <= MAY_CHANGE, f"{cfg.out_dir} was started with another {changed - MAY_CHANGE}; keep its flags")
    for name in state.keys() & saved.keys():
        state[name].load_state_dict(saved[name])
    if RANK == 0:
        Path(cfg.out_dir, "samples").mkdir(parents=True, exist_ok=True)
        with Path(cfg.out_dir, "metrics.jsonl").open("a") as file:
            file.truncate(min(saved["log_bytes"], file.tell()))  # the later steps will be taken again

    sinks = [lambda row: tqdm.write("  ".join(f"{k} {v:.6g}" for k, v in row.items() if type(v) in (int, float)))]
    if cfg.trackers == "wandb" and RANK == 0:
        import wandb

        wandb.init(group=Path(cfg.out_dir).name, dir=cfg.out_dir, config=header["config"])
        to_image = maybe_transform("sample", lambda p: wandb.Image(f"{cfg.out_dir}/{p}") if p.endswith(".png") else p)
        sinks.append(compose(to_image, lambda record: wandb.log(record, step=record["step"], commit=True)))
    log_fn = make_log_fn(jsonl_sink(cfg.out_dir), *sinks)  # it does nothing, except on rank 0

    @torch.no_grad()
    def validate(step: int, weights: Record) -> Record:
        trained = copy.deepcopy(model.state_dict())
        model.eval().load_state_dict(weights)
        for buffer in model.buffers() if WORLD_SIZE > 1 else []:
            torch.distributed.broadcast(buffer, src=0)  # each rank has its own batch statistics; rank 0's are saved
        log: Record = {}
        for start in range(0, len(val_set), cfg.micro_batch_size)[RANK::WORLD_SIZE]:  # each item counts once
            indices = range(len(val_set))[start : start + cfg.micro_batch_size]
            _, _, metrics = forward(cfg, model, load(val_set, indices, seed=-3 - start), len(indices), "val")
            accum_log(log, metrics)
        shown = val_set if len(val_set) else train_set  # samples are made of its first items
        stem = Path(cfg.out_dir, f"samples/step_{step:08d}")
        sample = save_sample(model, load(shown, range(len(shown))[:8], seed=-1), stem) if RANK == 0 else None
        model.train().load_state_dict(trained)
        return reduce_log(log) | ({"sample": os.path.relpath(sample, cfg.out_dir)} if sample else {})

    log: Record = {}
    tqdm.monitor_interval = 0  # or tqdm starts a thread
    for step in tqdm(range(saved["step"] + 1, cfg.steps + 1), desc=cfg.out_dir, miniters=1, disable=RANK > 0):
        for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = peak_rate * lr_factor(cfg, step)
        frozen_norms.eval()  # model.train() wakes them, after each validation too
        model.zero_grad()
        total_weight = torch.full((), 1e-30, device=cfg.device)  # not 0, as a step may have no weight at all
        for start in starts:
            places = range((step - 1) * cfg.batch_size, step * cfg.batch_size)[start : start + cfg.micro_batch_size]
            indices = [shuffled(place // len(train_set))[place % len(train_set)] for place in places]
            batch = load(train_set, indices, seed=places[0])
            with ddp.no_sync() if WORLD_SIZE > 1 and start != starts[-1] else nullcontext():
                loss, weight, metrics = forward(cfg, ddp, batch, len(indices), "train")
                scaler.scale(loss * (weight * WORLD_SIZE)).backward()  # DDP divides by WORLD_SIZE, but we want the sum
            total_weight += weight
            accum_log(log, metrics)  # add yours as {"train/x": Mean(x, weight)}: a plain tensor would be summed
        if WORLD_SIZE > 1:
            torch.distributed.all_reduce(total_weight)
        scaler.unscale_(optimizer)
        torch._foreach_div_([p.grad for p in parameters if p.grad is not None], total_weight)
        seed_all(cfg, 2**31 + step)  # from here on, each .grad is the whole batch's, and all ranks draw alike
        grad_norm = torch.nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or torch.inf)
        scaler.step(optimizer)
        scaler.update()
        ema.update(step)

        intervals = {"log": cfg.log_every, "eval": cfg.eval_every, "save": cfg.save_every}
        due = {job for job, every in intervals.items() if step == cfg.steps or (every and step % every == 0)}
        if due:
            record = {"step": step, "lr": float(optimizer.param_groups[0]["lr"]), "grad_norm": float(grad_norm)}
            record |= reduce_log(log)  # over the ranks, and the steps since the last record
            log = {}
            is_finite = np.isfinite(record["train/loss"]) and not any(p.isnan().any() for p in parameters)
            require(is_finite, f"the loss or its gradient is not finite by step {step}; try a lower --lr")
            if "eval" in due:
                record |= validate(step, ema.state_dict())
            log_fn(record)
        if "save" in due and RANK == 0:  # under another name first, so that a kill leaves no half of a checkpoint
            facts = header | {"step": step, "log_bytes": os.path.getsize(f"{cfg.out_dir}/metrics.jsonl")}
            torch.save(facts | {name: part.state_dict() for name, part in state.items()}, f"{cfg.out_dir}/partial")
            os.renames(f"{cfg.out_dir}/partial", f"{cfg.out_dir}/checkpoints/step_{step:08d}.pt")


if __name__ == "__main__":
    main()
    if WORLD_SIZE > 1:
        torch.distributed.destroy_process_group()  # once DDP is gone, which could hang as the group's last holder
