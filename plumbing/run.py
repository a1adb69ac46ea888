"""A job as its script sees it: its steps, its records, its evaluations, and how it ends."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from torch import nn

from log_relay import Job, background_relays
from log_utils import Record
from plumbing.between_steps import BetweenSteps
from plumbing.data.batches import CutShort
from plumbing.job import console
from plumbing.job.console import fail, say
from plumbing.job.flags import is_due
from plumbing.job.folder import STOP_FILE
from plumbing.job.processes import end_scope
from plumbing.job.ranks import LOCAL_RANK, RANK, WORLD_SIZE
from plumbing.job.scope import Scope
from plumbing.job.seeds import START, seed_all
from plumbing.job.watchdog import Watchdog
from plumbing.saving.checkpoints import Checkpoints
from plumbing.saving.checks import check_not_replaced, check_state
from plumbing.saving.writer import Writer
from plumbing.start import Start
from plumbing.step.weights import evaluating

LAST_WRITE_SECONDS = 300  # that a hung job gives a checkpoint that is under way


class Run(Start):
    """Leaving it, by any road, puts back the signal handlers and ends the run's threads, workers and locks."""

    rank = RANK
    world_size = WORLD_SIZE

    def __init__(self, train_config: Any, model_config: Any, data_config: Any, argv: list[str] | None = None) -> None:
        if Scope.current.is_running:
            fail("this process is in a run already, whose random generators a second would share; use a new process")
        self.scope = Scope.current = Scope()
        try:
            super().__init__([train_config, model_config, data_config], argv)
        except BaseException as error:
            end_scope(error, ranks_agree=False)
            raise
        self.watchdog = Watchdog(self.cfg.timeout, start=False)
        self.writer = Writer(self.cfg.background_saves)
        self.watchdog.before_exit = lambda: self.writer.wait(min(LAST_WRITE_SECONDS, self.cfg.timeout))
        self.job = Job()
        self.first_step = 0
        self.has_work = True
        self.has_finished = False
        self.is_evaluating = False
        self.between: BetweenSteps | None = None  # while the loop runs

    def __enter__(self) -> Self:
        self.scope.is_running = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        ranks_agree = error is None
        try:
            if self.between and self.between.save_after(error):
                self.finish(self.step)
                ranks_agree = True
        except BaseException as second_error:
            ranks_agree = False
            if error is None:
                error = second_error
                raise
        finally:
            end_scope(error, ranks_agree)

    # For the loop

    def steps(self, checkpoints: Checkpoints, report: Callable[[int, Record], None]) -> Iterator[int]:
        """Restores the state, and yields each step, seeded, until the last or until any rank is told to stop.

        `report` is called only for a step that is due but has had no report, as when a kill came after its save.
        """
        if self.cfg.eval_only:
            fail("--eval-only takes no steps; keep the branch for it above the loop")
        self.step = checkpoints.restore()
        self.between = between = BetweenSteps(self, checkpoints, report)
        between.begin()
        script = sys._getframe(1)
        checkpoints.before_first_save = check_state(dict(script.f_locals), checkpoints.state.parts)
        saved = {name: thing for name, thing in checkpoints.state.parts.items() if script.f_locals.get(name) is thing}
        between.check_names = lambda: check_not_replaced(script.f_locals, saved)
        while self.step < self.cfg.steps and not self.watchdog.stop:
            self.step += 1
            between.is_whole = False
            seed_all(self.cfg.seed, self.step, START)
            yield self.step
            between.settle()
        between.bar.close()
        self.between = None
        self.finish(self.step)

    def is_due(self, *intervals: int) -> bool:
        """At each multiple of an interval, and at the last step."""
        return is_due(self.cfg, self.step, *intervals)

    @property
    def is_stopping(self) -> bool:
        """The same on all ranks."""
        return bool(self.watchdog.stop)

    def needs_record(self) -> bool:
        """Ends the step's work. True if a record, validation or save is due, or the run is to stop. A collective."""
        return self.in_the_loop().end_work()

    def new_record(self) -> Record:
        """The step, the time, the epoch and the speed since the last record. A collective that waits for the device."""
        return self.in_the_loop().new_record()

    def in_the_loop(self) -> BetweenSteps:
        return self.between or fail("records are made inside the loop over run.steps()")

    def show(self, record: Record) -> None:
        """A sink: the progress bar and the console."""
        if self.between:
            console.show(self.between.bar, record)
        else:
            say(console.format_record(record))

    # For validation

    @contextmanager
    def evaluating(self, model: nn.Module, weights: Record) -> Iterator[Record]:
        """Inside, the model is in eval mode with `weights`. Yields a dict for the results, which a signal empties."""
        began = time.perf_counter()
        results: Record = {}
        self.is_evaluating = True
        try:
            with suppress(CutShort), evaluating(model, weights, alone=self.watchdog.must_hurry()):
                yield results
        except RuntimeError as error:
            if "require grad" in str(error):
                error.add_note("Validation has no gradients: put that part of the model under `torch.enable_grad()`.")
            raise
        finally:
            self.is_evaluating = False
        results["perf/eval_seconds"] = time.perf_counter() - began
        if self.watchdog.must_hurry():
            results.clear()
        if self.has_finished:  # it is a test after the loop
            self.job.exit_code = self.watchdog.finish() if results else self.finish(self.step)

    def write_sample(self, step: int, save_sample: Callable[[Path], Any], until_signal: bool = True) -> Record:
        """Calls `save_sample` with a path that lacks a suffix, and returns the record's entry for the file."""
        out_dir = self.folder.path
        stem = out_dir / ("eval" if self.cfg.eval_only else "samples") / f"step_{step:08d}"
        try:
            stem.parent.mkdir(parents=self.cfg.eval_only, exist_ok=True)
            path = self.watchdog.unless_stopped(lambda: save_sample(stem)) if until_signal else save_sample(stem)
        except OSError:
            if self.folder.path == out_dir:
                raise
            return {}  # the folder is lost, and the run is about to say so
        return {"sample": os.path.relpath(path, out_dir)} if path else {}

    def show_results(self, step: int, results: Record) -> int:
        """Ends a job of --eval-only, and returns its exit code."""
        say(f"{console.format_record({'step': step} | results)}  (in {self.folder})")
        return self.finish(step)

    # Starting and ending

    def start_watchdog(self) -> Watchdog:
        self.watchdog.start()
        return self.watchdog

    @contextmanager
    def feeding_trackers(self) -> Iterator[None]:
        with background_relays(self.folder.path, self.trackers, self.has_work, self.command) as self.job:
            yield

    @property
    def exit_code(self) -> int:
        """After the loop: 0 for a finished run or a stop_run, 1 for an error, and 128 plus its number for a signal."""
        return self.job.exit_code

    def finish(self, step: int) -> int:
        """Waits for the last checkpoint, says how the job went, and returns its exit code. A collective."""
        watchdog = self.watchdog
        was_stopped = watchdog.stop
        self.writer.wait()
        watchdog.vote()
        if not was_stopped:
            watchdog.stop = 0  # a signal that comes now has stopped nothing
        if not self.cfg.eval_only and not self.writer.has_failed:
            self.say_outcome(step)
        if watchdog.failure and LOCAL_RANK == 0:
            for failure in dict.fromkeys([watchdog.failure, *self.scope.failures]):
                with suppress(OSError):
                    print(f"error: {failure}", file=sys.stderr, flush=True)
        self.has_finished = True
        self.job.exit_code = watchdog.finish()
        return self.job.exit_code

    def say_outcome(self, step: int) -> None:
        watchdog, out_dir = self.watchdog, self.folder.current
        advice = ""
        if watchdog.failure:
            outcome = "stopped by an error"
        elif watchdog.stop > 0:
            outcome = f"stopped by {signal.Signals(watchdog.stop).name}"
        elif watchdog.reason:
            outcome = f"the run has stopped itself ({watchdog.reason})"
            advice = f"To train on, delete {out_dir / STOP_FILE}"
        else:
            outcome = "the run is finished"
            advice = f"To extend it, pass --steps with more than {step}"
        say_where(outcome, out_dir, step)
        if watchdog.stop > 0 and not watchdog.failure:
            say(f"to resume: {self.resume_command()}")
        if advice and step == self.first_step:
            say(f"no step was taken, and no flag has had an effect. {advice}; to start another, give a new --out-dir.")


def say_where(outcome: str, out_dir: Path, step: int) -> None:
    samples = [path for path in out_dir.glob(f"samples/step_{step:08d}*") if ".before" not in path.suffixes]
    paths = [*out_dir.glob(f"checkpoints/step_{step:08d}.pt"), *samples]
    say("\n  ".join([f"{outcome} at step {step}:", *map(str, paths)]))
