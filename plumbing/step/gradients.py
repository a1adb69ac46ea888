"""Turns the backward passes of a step's micro-batches into the gradient of the whole batch's mean."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from log_utils import Record
from plumbing.data.batches import MicroBatch
from plumbing.job.collectives import are_uneven, refusing_uneven_collectives
from plumbing.job.console import fail
from plumbing.job.nested import local
from plumbing.job.ranks import WORLD_SIZE, from_every_rank, from_rank_zero, start_mean_over_ranks
from plumbing.job.seeds import FORWARD, UPDATE, seed_all
from plumbing.step.bad_steps import BadSteps
from plumbing.step.buckets import Buckets
from plumbing.step.optimizers import check_optimizers, parameters_of
from plumbing.step.weights import Averages

if TYPE_CHECKING:
    from plumbing.run import Run


class Gradients:
    """`ddp` is the module that training calls: the model, in whatever wraps it."""

    def __init__(self, run: "Run", ddp: nn.Module, optimizers: Record, scaler: torch.amp.GradScaler) -> None:
        self.run = run
        self.optimizers = optimizers
        self.scaler = scaler
        self.buckets = Buckets(ddp)
        self.net: nn.Module = ddp.module if self.buckets.is_ddp else ddp  # type: ignore[assignment]
        self.parameters = optimized_parameters(self.net, optimizers)  # the ones to clip
        self.all = list(self.net.parameters())
        self.frozen = [parameter for parameter in self.all if not parameter.requires_grad]
        self.averages: list[Averages] = []  # to be told of a parameter that starts to train
        self.bad_steps = BadSteps(run.cfg.skip_bad_steps, self.net, scaler, optimizers)
        check_optimizers(self.net, optimizers, self.parameters)

        # Weights count in this unit for each example, since token counts would overflow fp16. None: yet to be seen.
        self.unit: float | None = None if scaler.is_enabled() else 1.0
        self.split = [WORLD_SIZE, run.cfg.batch_size, run.cfg.micro_batch_size]
        self.is_split_tried = False
        self.micro: MicroBatch | None = None  # the one in hand
        self.total_weight: Any = 0.0
        self.mean_weight: Callable[[], Tensor] | None = None
        self.step = 0
        self.log: Record = {}

    def accumulate(self, micro_batches: Iterable[MicroBatch], log: Record | None = None) -> Iterator[MicroBatch]:
        """Clears the gradients, and yields the micro-batches. At its end, which is a collective, each .grad is true."""
        self.buckets.clear(self.all)
        if self.step != self.run.step:  # a second pass, as SAM makes, belongs to the step of the first
            self.step = self.run.step
            self.log = {} if log is None else log
            self.bad_steps.begin(self.log)
        self.total_weight, self.mean_weight = 0.0, None
        cfg = self.run.cfg
        is_risky = not self.is_split_tried and are_uneven(cfg)
        with refusing_uneven_collectives(self.net, cfg) if is_risky else nullcontext():
            for self.micro in micro_batches:
                if not inspect.isgenerator(micro_batches):  # they were seeded when they were put in a list
                    seed_all(cfg.seed, self.micro.number, FORWARD)
                yield self.micro
        if self.micro is None:
            fail("gradients.accumulate() got no micro-batch; for a second pass, use list(batches.next_step())")
        self.is_split_tried = True
        self.finish()
        seed_all(cfg.seed, self.run.step, UPDATE)

    def share(self, weight: Any) -> Any:
        """What to multiply a micro-batch's mean loss by, if it is the mean of `weight` things."""
        if self.micro is None:
            fail("gradients.share() belongs inside the loop over gradients.accumulate()")
        if self.unit is None:
            unit = from_rank_zero(lambda: float(weight) / self.micro.size)  # type: ignore[union-attr]
            self.unit = unit if 0 < unit < math.inf else 1.0
        share = weight / (self.run.cfg.batch_size / WORLD_SIZE * self.unit)
        self.total_weight += share
        if self.micro.is_last and WORLD_SIZE > 1:
            self.mean_weight = start_mean_over_ranks(self.total_weight, self.run.device)  # beside the backward pass
            self.buckets.excuse_frozen()
        return share

    def finish(self) -> None:
        if isinstance(self.total_weight, float) and self.total_weight == 1 and WORLD_SIZE == 1:
            mean_weight = None  # nothing to divide
        else:
            mean_weight = (self.mean_weight or start_mean_over_ranks(self.total_weight, self.run.device))()
        self.micro = None
        self.buckets.finish()
        if any(parameter.requires_grad for parameter in self.frozen):
            self.frozen = [parameter for parameter in self.frozen if not parameter.requires_grad]
            check_optimizers(self.net, self.optimizers, self.parameters)
            for averages in self.averages:
                averages.take_in()
        for optimizer in self.optimizers.values():
            self.scaler.unscale_(optimizer)
        if mean_weight is not None:
            divide(self.all, mean_weight)

    def allow_update(self, grad_norm: Tensor) -> bool:
        """False, on all ranks, for a bad step that is to be skipped. Any other bad step ends the run unsaved."""
        if self.micro is not None:
            fail("the gradient is not whole yet; clip and update after the loop over gradients.accumulate() has ended")
        return self.bad_steps.allows(self.run.step, self.log, grad_norm)

    def state_dict(self) -> Record:
        unit = self.unit if self.scaler.is_enabled() else None
        return {"unit": unit, "split": self.split, "buckets": self.buckets.order}

    def load_state_dict(self, state: Record) -> None:
        if self.scaler.is_enabled():
            self.unit = state["unit"]
        self.is_split_tried = state["split"] == self.split
        self.buckets.regroup(state["buckets"])


def divide(parameters: Iterable[nn.Parameter], total_weight: Tensor) -> None:
    """Turns the gradient of a weighted sum into that of the mean. It is 0 if nothing had weight."""
    gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if gradients:
        torch._foreach_mul_(gradients, total_weight.reciprocal().nan_to_num_(nan=math.nan, posinf=0.0))


def optimized_parameters(model: nn.Module, state: Record) -> list[nn.Parameter]:
    """Those of the model's that an optimizer in `state` holds, on any rank. A collective."""
    optimizers = [part for part in state.values() if hasattr(part, "param_groups")]
    held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    mine = {name for name, parameter in model.named_parameters() if id(parameter) in held}
    names = set().union(*from_every_rank(mine))
    return [parameter for name, parameter in model.named_parameters() if name in names]
