"""All that one run changes in its process, in one place, so that the next run in that process starts clean."""

from contextlib import ExitStack
from typing import Any, ClassVar


class Scope(ExitStack):
    """Closing it ends the run's threads, workers and locks. Outside a run, `current` is a spare one."""

    current: ClassVar["Scope"]  # for plain functions such as stop_run and seed_all, which are handed no run

    def __init__(self) -> None:
        super().__init__()
        self.leaving = ExitStack()  # closed last, since signals must be harmless until the ranks have parted
        self.is_running = False
        self.said: set[str] = set()  # what is said only once
        self.reasons: list[str] = []  # this rank's, for stopping for good
        self.failures: list[str] = []  # and for stopping with an error
        self.loaders: list[Any] = []  # whose workers are alive
        self.accelerator: Any = None  # the module of the run's device, such as torch.cuda
        self.unlogged_outputs: set[str] = set()  # of the model's
        self.lacks_weight = False  # the model's latest output had no "weight"


Scope.current = Scope()
