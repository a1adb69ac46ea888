"""What a run prints: messages, warnings, errors, records and the progress bar."""

import sys
from contextlib import suppress
from typing import NoReturn

from tqdm import tqdm

from log_utils import Record, include
from plumbing.job.ranks import RANK, from_every_rank
from plumbing.job.scope import Scope


def say_from_any_rank(message: str) -> None:
    with suppress(OSError):  # the terminal or a `| tee` may be gone, and the run has yet to save
        tqdm.write(message + "\n", end="")  # one write, so that the ranks' lines do not mix
        sys.stdout.flush()


def say(message: str) -> None:
    if RANK == 0:
        say_from_any_rank(message)


def say_once(message: str) -> None:
    if message not in Scope.current.said:
        Scope.current.said.add(message)
        say(message)


def warn(message: str) -> None:
    say_once(f"warning: {message}")


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def fail_together(message: str) -> None:
    """Every rank fails with the first message that any of them has. A collective."""
    for cause in filter(None, from_every_rank(message)):
        fail(cause)


def briefly(error: BaseException) -> str:
    """An error's kind and text, on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}"


class Bar(tqdm):
    monitor_interval = 0  # tqdm's thread for that would outlive the run


def progress_bar(step: int, steps: int) -> tqdm:
    """It shows on rank 0, and only on a terminal."""
    return Bar(total=max(steps, step), initial=step, miniters=1, file=sys.stdout, disable=None if RANK == 0 else True)


def format_record(record: Record) -> str:
    words = []
    for key, value in record.items():
        is_timing = key == "time" or key.endswith(("_seconds", "/seconds", "_fraction"))
        if not is_timing and not isinstance(value, dict):  # a histogram would fill the screen
            words.append(f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}")
    return "  ".join(words)


def show(bar: tqdm, record: Record) -> None:
    """A sink. A terminal gets the losses on its bar, and a line only for an evaluated step."""
    if not bar.disable:
        bar.set_postfix_str(format_record(include("*/loss")(record)))
    if bar.disable or "perf/eval_seconds" in record:
        say(format_record(record))
