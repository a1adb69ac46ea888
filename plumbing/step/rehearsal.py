"""Passes at the start that change nothing, and are the same at every start."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from plumbing.data.batches import MicroBatch, MicroBatches
from plumbing.job.collectives import CollectiveWatch
from plumbing.job.console import fail, warn
from plumbing.job.ranks import WORLD_SIZE, from_rank_zero
from plumbing.step.gradients import check_all_parameters_used
from plumbing.step.weights import undoing


def first_batch(batches: MicroBatches, size: int) -> MicroBatch:
    return batches.first(size) or fail("the training set is empty; check the data's flags and build_datasets")


@torch.no_grad()
def fill_lazy_layers(model: nn.Module, batches: MicroBatches) -> None:
    """A layer such as nn.LazyLinear has no weights before its first pass, and DDP and the EMA need them."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        model.eval()(first_batch(batches, batches.loading.micro_batch_size).batch)
        model.train()


def rehearse_step(forward: Callable[..., Any], ddp: Any, model: nn.Module, batches: MicroBatches) -> float:
    """Returns the typical weight of one rank's share of a step. A collective.

    DDP also regroups the gradients after its first pass, so the first step after a resume would round differently.
    """
    run = batches.run
    share = run.cfg.batch_size / WORLD_SIZE
    if run.cfg.eval_only or (WORLD_SIZE == 1 and run.amp_dtype != torch.float16):
        return share
    micro = first_batch(batches, len(batches.loading.cuts[0]))
    with undoing(model):
        loss, weight, _ = forward(ddp, micro, run.autocast)
        loss.backward()
        check_all_parameters_used(ddp)
    model.zero_grad()
    check_collectives(lambda micro: forward(model, micro, run.autocast), model, batches)
    per_example = from_rank_zero(lambda: float(weight) / micro.size)
    return share * (per_example if 0 < per_example < math.inf else 1.0)


def check_collectives(forward: Callable[[MicroBatch], Any], model: nn.Module, batches: MicroBatches) -> None:
    """A collective in the model's pass needs every rank to make that pass, and often with as many examples."""
    sizes = [len(cut) for cut in batches.loading.cuts]
    counts_differ = len(sizes) % WORLD_SIZE > 0
    if WORLD_SIZE == 1 or (not counts_differ and sizes[0] == sizes[-1]):
        return

    def shapes_with(size: int) -> list[Any]:
        micro = first_batch(batches, size)
        with undoing(model):
            with CollectiveWatch() as watch:
                loss, _, _ = forward(micro)
            loss.backward()  # FSDP expects one. DDP takes no part in it, as its own forward pass was not called.
        model.zero_grad()
        return watch.shapes

    largest = shapes_with(sizes[0])
    if not largest:
        return
    problem = "the model's forward pass has a collective, but the ranks' micro-batches differ"
    fix = f"use {sizes_that_divide(sum(sizes), sizes[0])}"
    if counts_differ:
        fail(f"{problem} in number: {len(sizes)} do not divide among {WORLD_SIZE} processes; {fix}")
    smallest = shapes_with(sizes[-1])
    if smallest[:1] != largest[:1]:
        fail(f"{problem} in size, from {sizes[-1]} to {sizes[0]}; {fix}")
    if smallest != largest:  # an earlier collective may have told the ranks each other's sizes
        warn(f"{problem} in size, from {sizes[-1]} to {sizes[0]}; unless the model pads them, {fix}")


def sizes_that_divide(batch_size: int, micro_batch_size: int) -> str:
    share = math.ceil(batch_size / WORLD_SIZE)
    size = next(size for size in range(min(micro_batch_size, share), 0, -1) if share % size == 0)
    batch = f"--batch-size {share * WORLD_SIZE} " if batch_size % WORLD_SIZE else ""
    return f"{batch}--micro-batch-size {size}"
