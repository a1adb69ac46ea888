"""Steps whose loss or gradient is not finite: finding the first without waiting for the device, or skipping them."""

import math
from typing import NoReturn

import torch
from torch import Tensor, nn

from log_utils import Record, accum_log
from plumbing.job.console import fail
from plumbing.job.ranks import max_over_ranks
from plumbing.step.weights import Buffers

NEVER = 2**62
STACKED_AT_ONCE = 100  # steps, which then take the memory of one
LOWEST_LOSS_SCALE = 2.0**-10  # an overflow at this scale is not fp16's fault; 26 in a row lead here from the start


class BadSteps:
    def __init__(self, limit: int, model: nn.Module, scaler: torch.amp.GradScaler, optimizers: Record) -> None:
        self.limit, self.model, self.scaler = limit, model, scaler
        # The scaler skips only the optimizer that overflowed, but clipping has spread its NaN to the others.
        self.looks_at_each_step = limit > 0 or (scaler.is_enabled() and len(optimizers) > 1)
        self.in_a_row = 0
        self.unchecked: list[tuple[Tensor, Tensor]] = []  # the latest steps' losses and norms
        self.sums: list[Tensor] = []  # of each earlier step's two, since the last check
        self.last_step = 0

    def begin(self, log: Record) -> None:
        """Notes what a skipped step must leave as it was."""
        if self.looks_at_each_step:
            self.log_before = dict(log)
            self.buffers_before = Buffers(self.model)

    def allows(self, step: int, log: Record, grad_norm: Tensor) -> bool:
        """Whether to update, the same on every rank. Without --skip-bad-steps, check() ends the run instead."""
        loss = log["train/loss"].total if "train/loss" in log else 0.0  # since the last record
        if self.looks_at_each_step:
            return self.decide(step, log, loss, grad_norm)
        if self.scaler.is_enabled():
            can_shrink = self.scaler.scale(torch.ones_like(grad_norm)) > LOWEST_LOSS_SCALE
            overflowed = ~grad_norm.isfinite() & can_shrink
            accum_log(log, {"skipped_steps": overflowed})
            grad_norm = grad_norm.masked_fill(overflowed, 0)
        self.unchecked.append((loss if isinstance(loss, Tensor) else grad_norm, grad_norm))  # a 0 if it had no weight
        self.last_step = step
        if len(self.unchecked) == STACKED_AT_ONCE:
            self.stack()
        return True

    def stack(self) -> None:
        losses, norms = map(torch.stack, zip(*self.unchecked, strict=True))
        self.sums.append(losses + norms)
        self.unchecked = []

    def decide(self, step: int, log: Record, loss: Tensor | float, grad_norm: Tensor) -> bool:
        """A collective that waits for the device."""
        bad_loss, bad_gradient = max_over_ranks(not torch.as_tensor(loss).isfinite(), not grad_norm.isfinite())
        is_skipped = bool(bad_loss or bad_gradient)
        can_shrink = self.scaler.is_enabled() and self.scaler.get_scale() > LOWEST_LOSS_SCALE
        if not is_skipped:
            self.in_a_row = 0
        elif bad_loss or not can_shrink:  # else it is an overflow, which a lower loss scale mends
            self.in_a_row += 1
            if self.in_a_row > self.limit:
                self.refuse(step)
            if bad_gradient:
                self.keep_loss_scale()
        if is_skipped:
            self.buffers_before.put_back(unsaved_too=True)
            log.clear()
            log.update(self.log_before)
        accum_log(log, {"skipped_steps": int(is_skipped)})
        return not is_skipped

    def keep_loss_scale(self) -> None:
        """The scaler's update will shrink it, and many bad examples would shrink it until gradients round to 0."""
        settings = self.scaler.state_dict()
        if settings:
            self.scaler.load_state_dict(settings | {"scale": settings["scale"] / settings["backoff_factor"]})

    def check(self) -> None:
        """Ends the run if a step was bad, before it is logged or saved. A collective that waits for the device."""
        if self.unchecked:
            self.stack()
        sums = [number for part in self.sums for number in part.tolist()]
        if sums:
            steps = enumerate(sums, start=self.last_step - len(sums) + 1)
            mine = next((step for step, number in steps if not math.isfinite(number)), NEVER)
            first = -max_over_ranks(-mine)[0]
            if first != NEVER:
                self.refuse(first)
        self.sums = []

    def refuse(self, step: int) -> NoReturn:
        fix = "pass --skip-bad-steps N to skip up to N such steps in a row"
        if self.limit:
            fix = f"raise --skip-bad-steps from {self.limit}, as many as have been skipped in a row"
        fail(f"the loss or gradient is not finite at step {step}; check its data, use a lower --lr, or {fix}")

    def state_dict(self) -> Record:
        return {"in_a_row": self.in_a_row}

    def load_state_dict(self, state: Record) -> None:
        self.in_a_row = state["in_a_row"]
