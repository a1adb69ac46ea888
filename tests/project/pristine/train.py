"""Trains the model of model.py on the examples of data.py. docs/recipes.md has the common edits to this file.

python train.py --help
torchrun --nproc-per-node 8 train.py --out-dir runs/first    # the same command resumes
"""

import math
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

import log_utils
import plumbing
from data import DataConfig, build_collate, build_datasets
from log_utils import Mean, Record, Statistic, accum_log, compose, make_log_fn, reduce_log
from model import ModelConfig, build_model, build_optimizer, save_sample


@dataclass
class TrainConfig:
    """Each field is a flag, and its comment is the flag's help."""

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
    amp: Literal["auto", "off", "bf16", "fp16"] = "auto"  # auto, off, bf16 or fp16; auto is off on a CPU
    compile: bool = False  # train through torch.compile
    seed: int = 0  # decides the first weights, the data order and every random draw

    log_every: int = 50  # steps between records; 0: only when evaluating or saving
    eval_every: int = 500  # steps between validations and samples; 0: only at the end
    save_every: int = 500  # steps between checkpoints; 0: only at the end
    keep: int = 3  # how many recent checkpoints stay
    keep_every: int = 0  # steps between checkpoints that stay for good; 0: none
    trackers: str = "none"  # comma-separated: wandb, tensorboard, module:factory
    project: str = ""  # the trackers' project; empty: their own default

    init_from: str = ""  # start a new run from this run, checkpoint, state dict or .safetensors file
    eval_only: bool = False  # only validate and sample the checkpoint that the run would start from
    device: str = "auto"  # cpu, cuda, mps, xpu or another accelerator; auto: cuda if there is one
    workers: int = 0  # loader processes for each rank
    timeout: float = 1800  # seconds without progress after which the job counts as hung
    skip_bad_steps: int = 0  # skip up to this many steps in a row whose loss or gradient is not finite; 0: stop
    cuda_graphs: bool = False  # replay the model's forward and backward passes as CUDA graphs
    background_saves: bool = True  # write checkpoints beside training, from a copy of the state in host memory
    epochs: float = 0  # passes over the training set, in the place of --steps; 0: off
    save_frozen: bool = True  # false: checkpoints leave out the frozen weights, and a resume builds them again


def lr_factor(cfg: TrainConfig, step: int) -> float:
    """Warm-up, plateau and decay, for steps counted from 1. It is never 0."""
    warmup = step / max(cfg.warmup_steps, 1)
    decay = (cfg.steps - step + 1) / max(cfg.decay_fraction * cfg.steps, 1)
    return min(warmup, 1.0, decay)


def forward(net: Any, micro: plumbing.MicroBatch, autocast: torch.autocast) -> tuple[Tensor, Any, Record]:
    """Returns a micro-batch's mean loss, its weight (the count that it is a mean over), and its metrics."""
    with autocast:
        output = net(micro.batch)
    loss, weight, numbers = plumbing.read_output(output, default_weight=micro.size)
    metrics = {}
    for name, value in numbers.items():
        metrics[f"{micro.split}/{name}"] = value if isinstance(value, Statistic) else Mean(value, weight)
    return loss, weight, metrics


class EMA(plumbing.Averages):
    """A float32 moving average of the trained weights and the running statistics. The rest is the model's own."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(model, enabled=decay > 0)
        self.decay = decay

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, step / (step + 9))  # so that the random first weights fade fast
        averages, weights = self.pairs()
        if averages:
            torch._foreach_lerp_(averages, weights, 1 - decay)


@torch.no_grad()
def validate(run: plumbing.Run, step: int, model: nn.Module, weights: Record, batches: plumbing.Batches) -> Record:
    """Validates and samples the model with `weights` in it. Every rank takes part. Returns {} if interrupted."""
    log: Record = {}
    with run.evaluating(model, weights) as results:
        for micro in batches.validation():
            _, _, metrics = forward(model, micro, run.autocast)
            if not micro.is_filler:  # a filler only keeps the ranks in step, for a model with a collective
                accum_log(log, metrics)
        results |= batches.with_val_loss(reduce_log(log))
        if run.rank == 0:
            results |= run.write_sample(step, partial(save_sample, model, batches.for_samples()))
    return results


def main(argv: list[str] | None = None) -> int:
    with plumbing.Run(TrainConfig, ModelConfig, DataConfig, argv) as run:  # the flags, the processes and the folder
        cfg, model_cfg, _ = run.configs
        batches = plumbing.Batches(run, build_datasets, build_collate)

        # `model` is always the plain module: on the device, with the weights of --init-from. Training calls `ddp`.
        model = plumbing.prepare_model(build_model(model_cfg, batches.info), batches)
        net: Any = torch.compile(model) if cfg.compile else model
        net = plumbing.graphed(net, run.device) if cfg.cuda_graphs else net
        ddp = DDP(net, find_unused_parameters=False, gradient_as_bucket_view=True) if run.world_size > 1 else net
        optimizer = build_optimizer(model, model_cfg, cfg.lr, cfg.weight_decay)
        optimizers = {"optimizer": optimizer}  # each one named here is scheduled, stepped and saved
        ema = EMA(model, cfg.ema_decay)
        scaler = torch.amp.GradScaler(run.device.type, enabled=run.amp_dtype == torch.float16)
        gradients = plumbing.Gradients(run, ddp, optimizers, scaler)

        # Only these objects survive a resume, so change them in place. plumbing.Values gives numbers a state_dict().
        state = {"model": model, "ema": ema, **optimizers, "scaler": scaler, "batches": batches, "gradients": gradients}
        checkpoints = plumbing.Checkpoints(run, state)
        if cfg.eval_only:
            step = checkpoints.restore()
            return run.show_results(step, validate(run, step, model, ema.state_dict(), batches))

        # Records go to these sinks, from rank 0. Trackers read metrics.jsonl, so transforms before it reach them.
        log_fn = make_log_fn(compose(log_utils.jsonl_sink(run.folder)), run.show)

        def report(step: int, record: Record) -> None:
            """Saves, validates and logs. Every rank takes part, with the same record."""
            if run.is_due(cfg.save_every, cfg.keep_every) or run.is_stopping:
                checkpoints.save(record)  # first, so that a kill in validation cannot cost this save
            if run.is_due(cfg.eval_every):
                record |= validate(run, step, model, ema.state_dict(), batches)
                checkpoints.save_if_best(record, lowest="val/loss")
            log_fn(record)

        log: Record = {}
        for step in run.steps(checkpoints, report):  # restores `state`, and redoes a report that a kill cut short
            for group, peak_rate in checkpoints.peak_rates(optimizers):
                group["lr"] = peak_rate * lr_factor(cfg, step)
            lr = optimizer.param_groups[0]["lr"]

            # Clear the gradients, and add up those of this rank's micro-batches, each by its weight.
            # For a second pass over them, make them a list. `log` is given so that a skipped step can be taken out.
            for micro in gradients.accumulate(batches.next_step(), log):
                with ddp.no_sync() if run.world_size > 1 and not micro.is_last else nullcontext():
                    loss, weight, metrics = forward(ddp, micro, run.autocast)
                    # `loss` is a plain mean. A penalty added to it here is trained on, but is not in train/loss.
                    scaler.scale(loss * gradients.share(weight)).backward()  # the last micro-batch's is a collective
                accum_log(log, metrics)  # add yours as {"train/x": Mean(x, weight)}: a plain tensor would be summed

            # From here on, each .grad is the true gradient of the whole batch, and all ranks draw the same numbers.
            grad_norm = nn.utils.clip_grad_norm_(gradients.parameters, cfg.max_grad_norm or math.inf)
            if gradients.allow_update(grad_norm):  # not if it is a bad step to skip
                for each in optimizers.values():
                    scaler.step(each)
                ema.update(step)
            scaler.update()

            if run.needs_record():  # a collective: is anything due, or has any rank been told to stop?
                record = run.new_record()  # the step, the time, the epoch and the speed
                record |= {"lr": float(lr), "grad_norm": float(grad_norm)}
                record |= reduce_log(log)  # a collective: over the ranks, and the steps since the last record
                report(step, record)
                log = {}
    return run.exit_code


__getattr__ = plumbing.released_names(globals())  # keeps old `from train import X` working; a fork may drop it

if __name__ == "__main__":
    sys.exit(main())
