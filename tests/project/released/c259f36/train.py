"""Trains the model of model.py on the examples of data.py. docs/recipes.md has the common edits to this file.

python train.py --help
torchrun --nproc-per-node 8 train.py --out-dir runs/first    # the same command resumes
"""

import math
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

import log_utils
from data import DataConfig, build_collate, build_datasets
from log_utils import Mean, Record, Statistic, accum_log, compose, make_log_fn, reduce_log
from model import ModelConfig, build_model, build_optimizer, save_sample
from plumbing import released_names
from plumbing.bad_steps import BadSteps
from plumbing.batches import MicroBatch, MicroBatches
from plumbing.checkpoints import Checkpointer
from plumbing.checks import check_setup
from plumbing.console import format_record, progress_bar, say, show
from plumbing.flags import is_due
from plumbing.gradients import check_all_parameters_used, divide_gradients, optimized_parameters
from plumbing.graphs import graphed
from plumbing.meter import Meter
from plumbing.optimizers import PeakRates
from plumbing.outputs import read_output
from plumbing.processes import launch
from plumbing.ranks import RANK, WORLD_SIZE, mean_over_ranks
from plumbing.rehearsal import fill_lazy_layers, rehearse_step
from plumbing.run import Run
from plumbing.seeds import FORWARD, LOADING, SETUP, START, UPDATE, seed_all
from plumbing.weights import WeightsToAverage, evaluating, with_averages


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

    init_from: str = ""  # start a new run from this checkpoint or state dict, or from this run's newest checkpoint
    eval_only: bool = False  # only validate and sample the checkpoint that the run would start from
    device: str = "auto"  # cpu or cuda; auto: cuda if there is one
    workers: int = 0  # loader processes for each rank
    timeout: float = 1800  # seconds without progress after which the job counts as hung
    skip_bad_steps: int = 0  # skip up to this many steps in a row whose loss or gradient is not finite; 0: stop
    cuda_graphs: bool = False  # replay the model's forward and backward passes as CUDA graphs
    background_saves: bool = True  # write checkpoints beside training, from a copy of the state in host memory


def lr_factor(cfg: TrainConfig, step: int) -> float:
    """Warm-up, plateau and decay, for steps counted from 1. It is never 0."""
    warmup = step / max(cfg.warmup_steps, 1)
    decay = (cfg.steps - step + 1) / max(cfg.decay_fraction * cfg.steps, 1)
    return min(warmup, 1.0, decay)


def forward(net: Any, micro: MicroBatch, autocast: torch.autocast) -> tuple[Tensor, Any, Record]:
    """Returns a micro-batch's mean loss, its weight (of how many things it is the mean), and its metrics."""
    with autocast:
        output = net(micro.batch)
    loss, weight, numbers = read_output(output, default_weight=micro.size)
    metrics = {}
    for name, value in numbers.items():
        metrics[f"{micro.split}/{name}"] = value if isinstance(value, Statistic) else Mean(value, weight)
    return loss, weight, metrics


class EMA:
    """A float32 moving average of the trained weights and the running statistics. The rest is the model's own."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.decay = decay
        self.live = WeightsToAverage(model) if decay else {}
        self.averages = {name: weight.detach().clone() for name, weight in self.live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, step / (step + 9))  # so that the random first weights fade fast
        if self.averages:
            torch._foreach_lerp_(list(self.averages.values()), list(self.live.values()), 1 - decay)

    def state_dict(self) -> Record:
        return with_averages(self.model, self.averages)

    def load_state_dict(self, weights: Record) -> None:
        for name, average in self.averages.items():
            average.copy_(weights[name])


@torch.no_grad()
def validate(run: Run, step: int, model: nn.Module, weights: Record, batches: MicroBatches) -> Record:
    """Validates and samples the model with `weights` in it. Every rank takes part. A signal leaves no results."""
    began = time.perf_counter()
    log: Record = {}
    with evaluating(model, weights):
        for micro in batches.validation():
            seed_all(run.cfg.seed, micro.number, FORWARD)
            _, _, metrics = forward(model, micro, run.autocast)
            if not micro.is_filler:  # a filler only keeps the ranks in step, for a model with a collective
                accum_log(log, metrics)
        if run.watchdog.must_hurry():
            return {}
        results = batches.with_val_loss(reduce_log(log))
        if RANK == 0:
            results |= run.write_sample(step, partial(save_sample, model, batches.for_samples()))
    results["perf/eval_seconds"] = time.perf_counter() - began
    return {} if run.watchdog.must_hurry() else results


def main() -> int:
    # Read the flags, join the other processes, and find the checkpoint to start from.
    run = Run(TrainConfig, ModelConfig, DataConfig)
    cfg, model_cfg, data_cfg = run.configs
    device = run.device

    seed_all(cfg.seed, SETUP, LOADING)
    train_set, val_set, info = build_datasets(data_cfg)
    batches = MicroBatches(run, train_set, val_set, info, build_collate(data_cfg, info))

    # `model` is always the plain module. Training calls it through `ddp`.
    seed_all(cfg.seed, SETUP, FORWARD)
    model = build_model(model_cfg, info).to(device).train()
    fill_lazy_layers(model, batches)
    net: Any = torch.compile(model) if cfg.compile else model
    net = graphed(net, device) if cfg.cuda_graphs else net
    ddp = DDP(net, find_unused_parameters=False, gradient_as_bucket_view=True) if WORLD_SIZE > 1 else net

    optimizer = build_optimizer(model, model_cfg, cfg.lr, cfg.weight_decay)
    optimizers = {"optimizer": optimizer}  # each one named here is scheduled, stepped and saved
    ema = EMA(model, cfg.ema_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=run.amp_dtype == torch.float16)
    bad_steps = BadSteps(cfg.skip_bad_steps, model, scaler, optimizers)

    # For DDP and fp16, a trial pass that is undone. Weights count in the unit it finds: token counts overflow fp16.
    typical_weight = rehearse_step(forward, ddp, model, batches)

    # Only what is named here survives a resume. It needs a state_dict(): plumbing.state.Values gives numbers one.
    state = {
        "model": model,
        "ema": ema,
        **optimizers,
        "scaler": scaler,
        "batches": batches,
        "bad_steps": bad_steps,
    }
    parameters = optimized_parameters(model, state)
    peak_rates = PeakRates(optimizers, state)
    checkpointer = Checkpointer(run, state)
    step = checkpointer.restore()
    watchdog = run.start_watchdog()
    if cfg.eval_only:
        results = validate(run, step, model, ema.state_dict(), batches)
        say(f"{format_record({'step': step} | results)}  (in {run.folder})")
        return run.finish(step)

    # Where records go, from rank 0. Trackers follow the file, so a transform before it shapes what they get too.
    owed_record = checkpointer.prepare_folder()  # if the job before saved this step, but did not live to report it
    bar = progress_bar(step, cfg.steps)
    log_fn = make_log_fn(
        compose(log_utils.jsonl_sink(run.folder)),  # put transforms first, such as log_utils.derive(...)
        partial(show, bar),
    )

    def report(step: int, record: Record) -> None:
        """Saves, evaluates and logs. Every rank takes part, with the same record. All is due at the last step."""
        if watchdog.stop or is_due(cfg, step, cfg.save_every, cfg.keep_every):
            checkpointer.save(record)  # first, so that a crash in validation cannot cost this save
        if is_due(cfg, step, cfg.eval_every):
            record |= validate(run, step, model, ema.state_dict(), batches)
            checkpointer.save_if_best(record, record.get("val/loss", math.inf))  # the lowest score wins
        log_fn(record)
        checkpointer.close_step(record)  # saves if the run has been told to stop meanwhile

    with run.feeding_trackers(), bar:
        batches.start(step)
        if owed_record:
            report(step, owed_record)
        log: Record = {}
        meter = Meter(batches)
        check_setup(locals())  # warns of what an edit has left out of `state` or of the optimizers
        while step < cfg.steps and not watchdog.stop:
            step += 1
            seed_all(cfg.seed, step, START)
            for group, peak_rate in peak_rates.groups():  # an optimizer with a scheduler in `state` is left to that
                group["lr"] = peak_rate * lr_factor(cfg, step)
            lr = optimizer.param_groups[0]["lr"]

            # Add up the gradients of this rank's micro-batches, each by its weight.
            model.zero_grad()
            bad_steps.begin(log)
            total_weight = 0.0
            for micro in batches.next_step():
                seed_all(cfg.seed, micro.number, FORWARD)
                with ddp.no_sync() if WORLD_SIZE > 1 and not micro.is_last else nullcontext():
                    loss, weight, metrics = forward(ddp, micro, run.autocast)
                    weight = weight / typical_weight
                    # `loss` is a plain mean. A penalty added to it here is trained on, but is not in train/loss.
                    scaler.scale(loss * weight).backward()  # the last one is a collective: it averages over the ranks
                total_weight += weight
                accum_log(log, metrics)
            check_all_parameters_used(ddp)
            for each in optimizers.values():
                scaler.unscale_(each)
            divide_gradients(model, mean_over_ranks(total_weight, device))
            seed_all(cfg.seed, step, UPDATE)

            # From here on, each .grad is the true gradient of the whole batch, and all ranks draw the same numbers.
            grad_norm = nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or math.inf)
            if bad_steps.allows(step, log, grad_norm):  # the gradient may not be finite
                for each in optimizers.values():
                    scaler.step(each)
                ema.update(step)
            scaler.update()
            bar.update()

            # Make all of a step's updates above this line: a checkpoint holds the state as it is here.
            batches.read_ahead()
            watchdog.vote()  # a collective: has any rank had a signal, or called plumbing.watchdog.stop_run?
            if watchdog.stop or is_due(cfg, step, cfg.log_every, cfg.eval_every, cfg.save_every, cfg.keep_every):
                bad_steps.check()  # the host waits for the device only at a record
                record = meter.read(step)  # the step, the time, the epoch and the speed
                record |= {"lr": float(lr), "grad_norm": float(grad_norm)}
                record |= reduce_log(log)  # a collective: over the ranks, and the steps since the last record
                report(step, record)
                log = {}
                meter.restart()
        bar.close()
        return run.finish(step)


__getattr__ = released_names(globals())  # for programs that import this file's former helpers; a fork may drop it

if __name__ == "__main__":
    sys.exit(launch(main))
