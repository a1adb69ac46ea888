"""Keeps programs working that were written against earlier releases. A fork may delete this folder."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A released module of plumbing, and the modules that now have its names.
MODULES = {
    "bad_steps": "step.bad_steps",
    "batches": "data.batches",
    "checkpoint_files": "saving.files",
    "checkpoints": "saving.checkpoints",
    "checks": "saving.checks",
    "console": "job.console",
    "flags": "job.flags",
    "gradients": "step.gradients",
    "graphs": "step.graphs",
    "meter": "data.meter",
    "nested": "job.nested",
    "optimizers": "step.optimizers",
    "outputs": "step.outputs",
    "processes": "job.processes",
    "ranks": "job.ranks",
    "rehearsal": "step.rehearsal",
    "seeds": "job.seeds",
    "state": "saving.state",
    "watchdog": "job.watchdog",
    "weights": "step.weights",
}


class ReleasedModules:
    """Answers `import plumbing.NAME` from the table."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "plumbing" and module in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in MODULES[module.__name__.removeprefix("plumbing.")].split():
            names = vars(importlib.import_module(f"plumbing.{home}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})


sys.meta_path.insert(0, ReleasedModules())
