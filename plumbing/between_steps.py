"""What happens between two steps: reading ahead, the vote on stopping, and settling a record with its checkpoint."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from log_relay.files import rewind_metrics
from log_utils import Record, jsonl_sink
from plumbing.data.batches import Batches
from plumbing.data.meter import Meter
from plumbing.job.console import briefly, fail, progress_bar, say_from_any_rank
from plumbing.job.processes import explain
from plumbing.job.ranks import on_any_rank
from plumbing.job.watchdog import stop_run, stop_with_error
from plumbing.saving.checkpoints import Checkpoints

if TYPE_CHECKING:
    from plumbing.run import Run

JOINING_SECONDS = 120  # that a rank which has raised waits for the others, to save with them


class BetweenSteps:
    def __init__(self, run: "Run", checkpoints: Checkpoints, report: Callable[[int, Record], None]) -> None:
        self.run = run
        self.checkpoints = checkpoints
        self.report = report
        parts = checkpoints.state.parts
        if not isinstance(parts.get("batches"), Batches) or "gradients" not in parts:
            fail('`state` must hold "batches" and "gradients", or a resume would not be exact')
        self.batches: Batches = parts["batches"]
        self.record = checkpoints.prepare_folder()  # of the step in hand, once it has one
        run.scope.enter_context(run.feeding_trackers())
        self.bar = run.scope.enter_context(progress_bar(run.step, run.cfg.steps))
        self.meter = Meter(self.batches)
        self.is_whole = True  # the step in hand has made its update
        self.is_order_checked = False
        self.check_names: Callable[[], None] = lambda: None
        self.signature: int | None = None  # of the state at the end of the work, in the step that checks the order

    def begin(self) -> None:
        """The job before may have saved this step, and not lived to report it."""
        self.batches.start(self.run.step)
        if self.record:
            self.report(self.run.step, self.record)
            self.close_record()
        self.meter.restart()

    def end_work(self) -> bool:
        run, cfg = self.run, self.run.cfg
        is_due = run.is_due(cfg.log_every, cfg.eval_every, cfg.save_every, cfg.keep_every)
        if not self.is_whole:
            self.is_whole = True
            self.bar.update()
            self.batches.read_ahead()
            run.watchdog.vote()
            if not self.is_order_checked and not is_due:
                self.signature = self.checkpoints.state.signature(with_weights=True)
        return is_due or run.is_stopping

    def new_record(self) -> Record:
        self.end_work()
        self.signature = None  # a report may change the state
        self.check_names()  # before a wrong step is logged or saved
        for gradients in self.checkpoints.gradients:
            gradients.bad_steps.check()
        self.record = self.meter.read(self.run.step)
        return self.record

    def settle(self) -> None:
        """After the last line of the loop's body."""
        if self.end_work() and not self.record:  # a `continue` has passed over it
            self.report(self.run.step, self.new_record())
        if self.record:
            self.check_names()  # again, as the run may stop before another record
            self.close_record()
        elif self.signature is not None:
            if on_any_rank(self.checkpoints.state.signature(with_weights=True) != self.signature):
                fail("the loop changes its state below run.needs_record(), where a save would miss it; move that above")
            self.is_order_checked = True
            self.signature = None

    def close_record(self) -> None:
        record, self.record = self.record, None
        self.checkpoints.close_step(record or {})
        self.meter.restart()

    def save_after(self, error: BaseException | None) -> bool:
        """The loop was left by that error, or else by a break. Saves with the other ranks, if the state is whole."""
        step, watchdog = self.run.step, self.run.watchdog
        if error is None:
            if not self.is_whole:
                fail(f"the loop was left in the middle of step {step}, unsaved; call stop_run(reason) instead")
            stop_run("the loop was left")
            self.record = self.record or self.new_record()
        elif not self.record or not (isinstance(error, Exception) or explain(error)):
            return False
        else:
            say_from_any_rank(f"saving step {step}, whose report has raised {briefly(error)}")
            stop_with_error(f"the report of step {step} has raised {type(error).__name__}; the step is saved")
            timeout, watchdog.timeout = watchdog.timeout, min(watchdog.timeout, JOINING_SECONDS)
            watchdog.vote()
            watchdog.timeout = timeout
            self.keep_record(error, self.record)
        self.close_record()
        return True

    def keep_record(self, error: BaseException, record: Record) -> None:
        """If only the logging has failed, the report has had its effect on the state, and must not be redone."""
        in_a_sink = any(frame.name == "log_fn" for frame in traceback.extract_tb(error.__traceback__))
        if in_a_sink and "perf/eval_seconds" in record:
            with suppress(OSError):
                if rewind_metrics(self.run.folder.path, record["step"]).get("step") != record["step"]:
                    jsonl_sink(self.run.folder)(record)
