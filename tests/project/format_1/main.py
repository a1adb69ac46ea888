"""The main() of the first release, word for word, as a program that imports today's helpers. Never edit main()."""

import functools
import math
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

import log_utils
import train
from data import build_collate, build_datasets
from log_utils import Max, Min, Record, accum_log, compose, make_log_fn, reduce_log
from model import build_model, build_optimizer
from train import (
    EMA,
    FORWARD,
    LOADING,
    RANK,
    SETUP,
    WORLD_SIZE,
    Batches,
    Checkpoints,
    Health,
    Objective,
    TrainConfig,
    Watchdog,
    average_and_clip,
    check_all_parameters_used,
    check_config,
    choose_out_dir,
    describe_run,
    evaluate,
    fail,
    format_record,
    from_rank_zero,
    is_due,
    join_processes,
    load_starting_point,
    lr_factor,
    make_config,
    parse_flags,
    peak_memory,
    pick_device,
    rehearse,
    remember_settings,
    say,
    say_outcome,
    seed_all,
    settle_configs,
    show,
)


def main() -> int:
    # Join the other processes, and find the checkpoint to start from.
    flags = parse_flags()
    launch = check_config(make_config(TrainConfig, flags))  # the flags alone; cfg adds a checkpoint's settings
    device = pick_device(launch.device)
    join_processes(device, launch.timeout)
    out_dir = from_rank_zero(lambda: choose_out_dir(launch))
    saved = load_starting_point(out_dir, launch)
    cfg, model_cfg, data_cfg = settle_configs(flags | {"out_dir": str(out_dir)}, saved)
    trackers = log_utils.parse_trackers(cfg.trackers) if RANK == 0 and not cfg.eval_only else []

    # Build the data and the state, then fill the state from the checkpoint.
    seed_all(cfg.seed, SETUP, LOADING)
    train_set, val_set, info = build_datasets(data_cfg)
    header = describe_run([cfg, model_cfg, data_cfg], [train_set, val_set], info, saved)
    batches = Batches(cfg, device, train_set, val_set, build_collate(data_cfg, info))
    seed_all(cfg.seed, SETUP, FORWARD)
    model = build_model(model_cfg, info).to(device).train()
    optimizer = remember_settings(build_optimizer(model, model_cfg, cfg.lr, cfg.weight_decay))
    ema = EMA(model, cfg.ema_decay)
    objective = Objective(model, cfg, device)
    scaler = torch.amp.GradScaler(device.type, enabled=objective.dtype == torch.float16)
    ddp: Any = objective
    if WORLD_SIZE > 1:
        ddp = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=False, gradient_as_bucket_view=True)
        ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)  # for speed; a hook of yours replaces it
    if WORLD_SIZE > 1 or scaler.is_enabled():
        rehearse(ddp, objective, batches)
    parameters = list(objective.parameters())
    checkpoints = Checkpoints(cfg, header, model=model, ema=ema, optimizer=optimizer, scaler=scaler)
    step, record = checkpoints.restore(saved)
    del saved  # it maps a file that will be pruned
    say(f"running on {WORLD_SIZE} x {device.type}, with AMP {objective.dtype or 'off'}")

    watchdog = Watchdog(cfg.timeout)
    if cfg.eval_only:
        results = evaluate(objective, ema, batches, watchdog, out_dir / "eval" / f"step_{step:08d}")
        say(f"{format_record({'step': step} | results)}  (in {out_dir})")
        return watchdog.finish()
    # The job before may have saved this step, and ended before it had evaluated or recorded it.
    report_is_owed = from_rank_zero(lambda: checkpoints.prepare_folder(step))

    # Where records go. Trackers follow the file, so a transform before it shapes what they get too.
    bar = tqdm(total=max(cfg.steps, step), initial=step, file=sys.stdout, disable=None if RANK == 0 else True)
    log_fn = make_log_fn(
        compose(log_utils.jsonl_sink(out_dir)),  # put transforms first, such as log_utils.derive(...)
        functools.partial(show, bar),
    )

    def report(step: int, record: Record) -> None:
        if is_due(cfg, step, cfg.save_every, cfg.keep_every):
            checkpoints.save(record)  # first, so that a crash in a validation or a sample loses no step
        if is_due(cfg, step, cfg.eval_every):
            record |= evaluate(objective, ema, batches, watchdog, out_dir / "samples" / f"step_{step:08d}")
            checkpoints.save_if_best(record, record.get("val/loss", math.inf))
        if watchdog.stop:
            checkpoints.save(record)
        log_fn(record)

    with log_utils.background_relays(out_dir, trackers), bar:
        if report_is_owed:
            report(step, record | {"time": time.time()})
        micro_batches, health = batches.training(step), Health(step, scaler, device)
        log: Record = {}
        began, began_at_step = time.perf_counter(), step
        while step < cfg.steps and not watchdog.stop:
            step += 1
            for group in optimizer.param_groups:
                group["lr"] = group["built_with"]["lr"] * lr_factor(cfg, step)  # see remember_settings

            # Gather the gradient of the weighted sum. The weights and any stop signal ride along: see Objective.
            for remaining in reversed(range(batches.per_step)):
                number, size, batch, waited = next(micro_batches)
                seed_all(cfg.seed, number, FORWARD)
                with ddp.no_sync() if remaining and WORLD_SIZE > 1 else nullcontext():
                    loss, metrics = ddp(batch, size, watchdog.received)
                    scaler.scale(loss).backward()  # collective: the last one averages over the ranks
                accum_log(log, metrics | {"waited": waited})
            check_all_parameters_used(ddp)

            # Update. Only after average_and_clip is .grad the gradient of the mean loss.
            scaler.unscale_(optimizer)
            grad_norm = average_and_clip(optimizer, objective.to_mean(scaler), cfg.max_grad_norm)
            health.update(log, grad_norm)
            scaler.step(optimizer)
            scaler.update()
            ema.update(step)
            watchdog.vote(objective.alarm.grad)  # collective: has any rank been told to stop?
            for parameter in parameters:  # zero_grad() is slower
                parameter.grad = None
            bar.update()

            if watchdog.stop or is_due(cfg, step, cfg.log_every, cfg.eval_every, cfg.save_every, cfg.keep_every):
                log |= {"grad_norm": Max(grad_norm), "last_good_step": Min(health.last_good_step)} | peak_memory(device)
                totals = reduce_log(log)  # collective, and the only wait for the device
                seconds = time.perf_counter() - began
                if (bad := int(totals.pop("last_good_step")) + 1) <= step:
                    fail(f"the loss or gradient is not finite at step {bad}; check its data, or use a lower --lr")
                record = {
                    "step": step,
                    "time": time.time(),
                    "epoch": step * cfg.batch_size / len(train_set),
                    "lr": float(optimizer.param_groups[0]["lr"]),
                    "perf/examples_per_second": (step - began_at_step) * cfg.batch_size / seconds,
                    "perf/data_wait_fraction": totals.pop("waited") / seconds,
                }
                report(step, record | totals)
                log, began, began_at_step = {}, time.perf_counter(), step
        bar.close()
        say_outcome(out_dir, step, watchdog.stop)
        return watchdog.finish()


if __name__ == "__main__":
    train.main = main
    sys.exit(train.run_main())
