"""The names that train.py defined in the first release and its loop no longer uses, with their arguments of then.

`from train import NAME` finds them here. Nothing else needs this file, and a fork may delete it.
"""

import importlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import log_utils
import plumbing
from log_relay.files import sync_to_disk
from log_utils import Max, Mean, Min, Record, accum_log, reduce_log
from plumbing.compat.second_release import launch, undoing
from plumbing.data.batches import SAMPLE_ITEMS
from plumbing.data.indexed import IndexedTraining, IndexedValidation, MicroBatchReader
from plumbing.data.sources import Loading, is_stream
from plumbing.job import devices, flags, nested, workers
from plumbing.job.console import fail, say
from plumbing.job.folder import lock_folder
from plumbing.job.ranks import RANK, WORLD_SIZE, from_rank_zero
from plumbing.job.scope import Scope
from plumbing.job.seeds import FORWARD, SETUP, seed_all
from plumbing.job.watchdog import Watchdog
from plumbing.run import say_where
from plumbing.saving import best, files, history, start
from plumbing.saving.checkpoints import refuse_misfit
from plumbing.saving.state import non_finite_names
from plumbing.start import describe, resume_command
from plumbing.step.bad_steps import LOWEST_LOSS_SCALE
from plumbing.step.buckets import check_all_parameters_used
from plumbing.step.optimizers import settings_of, with_changes, with_settings
from plumbing.step.outputs import read_output
from plumbing.step.weights import evaluating

# What train.py has defined or imported, by the module of plumbing that has it now.
MOVED = {
    "compat.first_release": """Objective average_and_clip Health rehearse non_finite_names remember_settings restoring
        say_outcome MicroBatchReader Batches load_starting_point describe_run Checkpoints resume_command""",
    "compat.second_release": """Checkpointer MicroBatches PeakRates check_all_parameters_used check_setup
        divide_gradients launch mean_over_ranks rehearse_step""",
    "data.batches": "MicroBatch SAMPLE_ITEMS",
    "data.meter": "Meter peak_memory",
    "data.order": "ORDER_BLOCK scramble order_block examples_at",
    "job.console": "format_record progress_bar show say fail",
    "job.devices": "pick_device",
    "job.flag_types": "TRUTH_WORDS convert",
    "job.flags": "LAUNCH_SETTINGS is_due flag_name defaults_of make_config plain_settings check_config",
    "job.folder": "choose_out_dir lock_folder",
    "job.nested": "is_float move",
    "job.processes": "DISK_ERRORS join_processes name_attempt",
    "job.ranks": "RANK WORLD_SIZE from_rank_zero",
    "job.seeds": "SETUP LOADING FORWARD START UPDATE seed_all",
    "job.watchdog": "UNDER_TORCHRUN PARENT Watchdog",
    "job.workers": "STOP_SIGNALS ignore_stop_signals close_loaders kill_loader_workers",
    "saving.files": "FORMAT list_checkpoints read_checkpoint checksums is_whole check_loadable",
    "saving.history": "git_commit",
    "step.bad_steps": "BadSteps LOWEST_LOSS_SCALE",
    "step.gradients": "optimized_parameters",
    "step.model": "fill_lazy_layers",
    "step.weights": "WeightsToAverage evaluating with_averages",
}


def names_for(train: Record) -> Record:
    """Some of them use train.py's own variables, which are looked up at each call."""
    sections = {"train": train["TrainConfig"], "model": train["ModelConfig"], "data": train["DataConfig"]}
    sections = train.setdefault("SECTIONS", sections)

    def processes() -> int:
        return train.get("WORLD_SIZE", WORLD_SIZE)

    def evaluate(objective: Objective, ema: Any, batches: Batches, watchdog: Watchdog, stem: Path) -> Record:
        return evaluate_with(train["save_sample"], objective, ema, batches, watchdog, stem)

    modules = {path: importlib.import_module(f"plumbing.{path}") for path in MOVED}
    names = {name: getattr(modules[path], name) for path, words in MOVED.items() for name in words.split()}
    names |= {"Max": Max, "Min": Min, "SECTIONS": sections, "evaluate": evaluate, "LOADERS": Scope.current.loaders}
    names |= {name: getattr(plumbing, name) for name in ("Run", "graphed", "read_output", "released_names")}
    names["parse_flags"] = partial(flags.read_flags, sections)
    names["settle_configs"] = partial(flags.settle_sections, sections)
    names["fit_micro_batch_size"] = lambda cfg, resuming: flags.fit_micro_batch_size(cfg, resuming, processes())
    names["run_main"] = lambda: launch(train["main"])
    return names | {"__all__": sorted(name for name in {*names, *train} if not name.startswith("_"))}


class Objective(nn.Module):
    """Turns the model's mean loss into a weighted sum. The gradient of `counter` gathers the step's total weight."""

    def __init__(self, model: nn.Module, cfg: Any, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.training_model: Callable[..., Any] = torch.compile(model) if cfg.compile else model
        self.counter = nn.Parameter(torch.zeros((), device=device))
        self.alarm = nn.Parameter(torch.zeros((), device=device))
        self.typical_weight = 1.0
        self.dtype = devices.amp_dtype(cfg.amp, device)

    def measure(self, batch: Any, size: int, split: str) -> tuple[Tensor, Any, Record]:
        with torch.autocast(self.counter.device.type, self.dtype) if self.dtype else nullcontext():
            output = (self.training_model if split == "train" else self.model)(batch)
        loss, weight, numbers = read_output(output, size)
        metrics = {
            f"{split}/{name}": value if isinstance(value, log_utils.Statistic) else Mean(value, weight)
            for name, value in numbers.items()
        }
        return loss, weight, metrics

    def forward(self, batch: Any, size: int, stop_signal: int = 0) -> tuple[Tensor, Record]:
        loss, weight, metrics = self.measure(batch, size, "train")
        total = (loss + self.counter) * (weight / self.typical_weight)
        return total.add(self.alarm, alpha=stop_signal) if WORLD_SIZE > 1 else total, metrics

    def to_mean(self, scaler: torch.amp.GradScaler) -> Tensor:
        assert self.counter.grad is not None
        return scaler.scale(self.counter.grad.reciprocal()).nan_to_num(posinf=0.0)


def average_and_clip(optimizer: torch.optim.Optimizer, to_mean: Tensor, max_norm: float) -> Tensor:
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))) * to_mean
    torch._foreach_mul_(grads, to_mean / (norm / max_norm).clamp(min=1.0) if max_norm else to_mean)
    return norm


class Health:
    def __init__(self, step: int, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self.scaler, self.checked_up_to = scaler, step
        self.good_up_to = torch.tensor(step, device=device)
        self.unchecked: list[Tensor] = []

    def update(self, log: Record, grad_norm: Tensor) -> None:
        if self.scaler.is_enabled():
            skipped = ~grad_norm.isfinite() & (self.scaler.scale(torch.ones_like(grad_norm)) > LOWEST_LOSS_SCALE)
            accum_log(log, {"skipped_steps": skipped})
            grad_norm = grad_norm.masked_fill(skipped, 0)
        if len(self.unchecked) == 100:
            self.check()
        self.unchecked.append(grad_norm + log["train/loss"].total)

    def check(self) -> None:
        if self.unchecked:
            good_in_a_row = torch.stack(self.unchecked).isfinite().cumprod(0).sum()
            self.good_up_to = self.good_up_to + good_in_a_row * (self.good_up_to == self.checked_up_to)
            self.checked_up_to += len(self.unchecked)
            self.unchecked = []

    @property
    def last_good_step(self) -> Tensor:
        self.check()
        return self.good_up_to


class Batches:
    def __init__(self, cfg: Any, device: torch.device, train_set: Any, val_set: Any, collate: Any) -> None:
        size = cfg.micro_batch_size or cfg.batch_size
        self.loading = Loading(cfg.seed, cfg.batch_size, size, collate, cfg.workers, device.type == "cuda", ahead=2)
        self.cfg, self.device, self.cuts = cfg, device, self.loading.cuts
        self.train, self.val = (MicroBatchReader(dataset, collate, cfg.seed) for dataset in (train_set, val_set))
        self.per_step = len(self.cuts[RANK::WORLD_SIZE])
        self.val_rounds = max(1, math.ceil(len(val_set) / size / WORLD_SIZE))
        self.val_loader = self.loader(self.val, IndexedValidation(val_set, self.loading).requests)

    def training(self, steps_done: int) -> Iterator[Any]:
        done = steps_done * len(self.cuts), steps_done * self.cfg.batch_size
        requests = IndexedTraining(self.train.dataset, self.loading).requests(*done, self.cfg.steps - steps_done)
        if self.cfg.workers:
            return self.serve(self.loader(self.train, requests))
        return self.serve(map(self.train.__getitem__, requests))

    def fixed(self, reader: MicroBatchReader, most: int) -> tuple[int, Any]:
        _, size, batch = reader[SETUP, range(min(most, len(reader.dataset)))]
        seed_all(self.cfg.seed, SETUP, FORWARD)
        return size, self.to_device(batch)

    def loader(self, reader: Any, requests: Iterable[Any]) -> Any:
        return workers.make_loader(reader, requests, self.cfg.workers, self.loading.pin)

    def serve(self, loader: Iterable[Any]) -> Iterator[tuple[int, int, Any, float]]:
        asked = time.perf_counter()
        for number, size, batch in loader:
            yield number, size, self.to_device(batch), time.perf_counter() - asked
            asked = time.perf_counter()

    def to_device(self, batch: Any) -> Any:
        return batch if self.device.type == "cpu" else nested.move(batch, self.device)


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    with undoing(model):
        yield
    model.train()


def rehearse(ddp: Any, objective: Objective, batches: Batches) -> None:
    size, batch = batches.fixed(batches.train, len(batches.cuts[0]))
    with restoring(objective.model):
        loss, metrics = ddp(batch, size)
        loss.backward()
        check_all_parameters_used(ddp)
    objective.zero_grad()
    per_example = from_rank_zero(lambda: float(metrics["train/loss"].weight) / size or 1.0)
    objective.typical_weight = per_example * batches.cfg.batch_size / WORLD_SIZE


@torch.no_grad()
def evaluate_with(
    save_sample: Any, objective: Objective, ema: Any, batches: Batches, watchdog: Watchdog, stem: Path
) -> Record:
    began = time.perf_counter()
    log: Record = {}
    with evaluating(objective.model, ema.state_dict()):
        micro_batches = batches.serve(batches.val_loader)
        for _ in range(batches.val_rounds):
            item = None if watchdog.stop else next(micro_batches, None)
            if item:
                number, size, batch, _ = item
                seed_all(batches.cfg.seed, number, FORWARD)
                accum_log(log, objective.measure(batch, size, "val")[2])
            if watchdog.vote():
                return {}
        results = reduce_log(log)
        if RANK == 0:
            stem.parent.mkdir(parents=True, exist_ok=True)
            _, batch = batches.fixed(batches.val if len(batches.val.dataset) else batches.train, SAMPLE_ITEMS)
            path = watchdog.unless_stopped(lambda: save_sample(objective.model, batch, stem))
            if path:
                results["sample"] = os.path.relpath(path, batches.cfg.out_dir)
    return {} if watchdog.vote() else results | {"perf/eval_seconds": time.perf_counter() - began}


def remember_settings(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Puts `built_with` into each group, and lets a setting changed since a checkpoint win over the saved one."""
    built_with = settings_of(optimizer)

    def adapt(optimizer: torch.optim.Optimizer, saved: Record) -> Record:
        return with_settings(with_changes(nested.on_host(saved, clone=True), built_with), built_with)

    for group, settings in zip(optimizer.param_groups, built_with, strict=True):
        group["built_with"] = settings
    optimizer.register_load_state_dict_pre_hook(adapt)
    return optimizer


def say_outcome(out_dir: Path, step: int, stop_signal: int) -> None:
    say_where(f"stopped by {signal.Signals(stop_signal).name}" if stop_signal else "the run is finished", out_dir, step)


def load_starting_point(out_dir: Path, launch: Any) -> Record:
    return log_utils.exclude("path", "origin", "file_*")(start.load_starting_point(out_dir, launch))


def describe_run(configs: list[Any], datasets: list[Any], info: Record, saved: Record) -> Record:
    if any(is_stream(dataset) or not hasattr(dataset, "__len__") for dataset in datasets):
        fail("a dataset has no length or cannot be indexed; give it __len__ and __getitem__, or use a list")
    train, val = map(len, datasets)
    return describe(configs, train, {"val": val}, info, saved)


class Checkpoints:
    """Only rank 0 writes, with no collective, and each method returns with its file on disk."""

    def __init__(self, cfg: Any, header: Record, **state: Any) -> None:
        self.cfg, self.header, self.state = cfg, header, state
        self.out_dir = Path(cfg.out_dir)
        self.folder, self.best_score = self.out_dir / "checkpoints", math.inf
        self.masks = {name: non_finite_names(part.state_dict()) for name, part in state.items()}

    def restore(self, saved: Record) -> tuple[int, Record]:
        for name in filter(saved.get, self.state):
            try:
                self.state[name].load_state_dict(saved[name])
            except (RuntimeError, ValueError, KeyError) as error:
                refuse_misfit(name, error, self.header["config"], saved["config"])
        return saved.get("step", 0), saved.get("record", {})

    def prepare_folder(self, step: int) -> bool:
        lock_folder(self.out_dir)
        history.set_aside_later_files(self.out_dir, step)
        is_owed = history.rewind_log(self.out_dir, self.cfg, step)
        best.roll_back(self.out_dir, step)
        self.best_score, _ = best.read_rival(self.out_dir, {}, math.inf)
        if step < self.cfg.steps:
            history.write_config(self.out_dir, self.header["config"])
            say(f"to resume: {resume_command(self.out_dir)}")
        return is_owed

    def save(self, record: Record) -> None:
        path = files.checkpoint_path(self.out_dir, record["step"])
        if RANK == 0 and not path.exists():
            began = time.perf_counter()
            sync_to_disk(self.out_dir / log_utils.METRICS_FILE)
            self.write(path, record)
            files.prune(self.out_dir, self.cfg.keep, self.cfg.keep_every, kept=set())
            record["perf/save_seconds"] = time.perf_counter() - began

    def save_if_best(self, record: Record, score: float) -> None:
        if RANK == 0 and score < self.best_score:
            self.write(self.folder / "best.pt", record, score=score)
            self.best_score = score

    def write(self, path: Path, record: Record, **extra: Any) -> None:
        step, parts = record["step"], {name: part.state_dict() for name, part in self.state.items()}
        bad = [key for name, part in parts.items() for key in non_finite_names(part) - self.masks[name]]
        if bad:
            fail(f"{min(bad)} is not finite at step {step}, which was not saved; resume with a lower --lr")
        files.write_file(path, self.header | parts | extra | {"step": step, "record": record})
