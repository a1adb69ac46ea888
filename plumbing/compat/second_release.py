"""What the train.py of c259f36 imports from plumbing and today's no longer uses, with the arguments of then."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.data.batches import Batches, MicroBatch
from plumbing.job.collectives import are_uneven, refusing_uneven_collectives
from plumbing.job.console import fail
from plumbing.job.processes import end_scope
from plumbing.job.ranks import RANK, WORLD_SIZE, from_rank_zero, start_mean_over_ranks
from plumbing.saving.checkpoints import Checkpoints
from plumbing.saving.checks import check_state
from plumbing.step.buckets import check_all_parameters_used
from plumbing.step.gradients import divide
from plumbing.step.optimizers import check_optimizers, schedulers_of
from plumbing.step.weights import keeping_state

Checkpointer = Checkpoints


class MicroBatches(Batches):
    def __init__(self, run: Any, train_set: Any, val_set: Any, info: Record, collate: Callable[..., Any]) -> None:
        super().__init__(run, lambda config: (train_set, val_set, info), lambda config, info: collate)

    def turn_epochs_into_steps(self, steps: int, examples: int) -> None:
        """A field of that name is the fork's own."""


class PeakRates:
    def __init__(self, optimizers: Record, state: Record) -> None:
        self.optimizers = {name: each for name, each in optimizers.items() if not schedulers_of(each, state)}
        self.rates = {name: [group["lr"] for group in each.param_groups] for name, each in self.optimizers.items()}

    def groups(self) -> Iterator[tuple[Record, float]]:
        for name, optimizer in self.optimizers.items():
            if len(optimizer.param_groups) != len(self.rates[name]):
                fail(f"{name} has gained a parameter group, which a resume would lack; build it with all its groups")
            yield from zip(optimizer.param_groups, self.rates[name], strict=True)


def mean_over_ranks(value: Tensor | float, device: torch.device) -> Tensor:
    return start_mean_over_ranks(value, device)()


def divide_gradients(model: nn.Module, total_weight: Tensor) -> None:
    divide(model.parameters(), total_weight)


def check_setup(variables: Record) -> None:
    if "checkpointer" in variables:
        checkpointer = variables["checkpointer"]
        checkpointer.before_first_save = check_state(variables, checkpointer.state.parts)
    if {"model", "optimizers", "parameters"} <= variables.keys():
        check_optimizers(variables["model"], variables["optimizers"], variables["parameters"])


@contextmanager
def undoing(model: nn.Module) -> Iterator[None]:
    with keeping_state(model, swapped={}):
        yield
    model.zero_grad()


def rehearse_step(forward: Callable[..., Any], ddp: Any, model: nn.Module, batches: Batches) -> float:
    """Lets DDP regroup its buckets, and returns the typical weight of one rank's share of a step."""
    run, cuts = batches.run, batches.loading.cuts
    share = run.cfg.batch_size / WORLD_SIZE
    if run.cfg.eval_only or (WORLD_SIZE == 1 and run.amp_dtype != torch.float16):
        return share

    def first(size: int) -> MicroBatch:
        return batches.first(size) or fail("the training set is empty; check the data's flags and build_datasets")

    micro = first(len(cuts[0]))
    with undoing(model):
        loss, weight, _ = forward(ddp, micro, run.autocast)
        loss.backward()
        check_all_parameters_used(ddp)
    if are_uneven(run.cfg):
        with undoing(model), refusing_uneven_collectives(model, run.cfg):
            forward(model, first(len(cuts[RANK::WORLD_SIZE][-1])), run.autocast)[0].backward()
    per_example = from_rank_zero(lambda: float(weight) / micro.size)
    return share * (per_example if 0 < per_example < math.inf else 1.0)


def launch(main: Callable[[], int]) -> int:
    try:
        code = main()
    except BaseException as error:
        end_scope(error, ranks_agree=False)
        raise
    end_scope(None, ranks_agree=True)
    return code
