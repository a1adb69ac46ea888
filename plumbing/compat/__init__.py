"""Keeps programs working that were written against earlier releases. A fork may delete this folder."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A released module of plumbing, and the one that now has its names. Those that are gone are in second_release.py.
MODULES = {name: f"job.{name}" for name in ("console", "flags", "nested", "processes", "ranks", "seeds", "watchdog")}
MODULES |= {name: f"step.{name}" for name in ("bad_steps", "gradients", "graphs", "optimizers", "outputs", "weights")}
MODULES |= {name: f"saving.{name}" for name in ("checkpoints", "checks", "state")}
MODULES |= {"batches": "data.batches", "meter": "data.meter", "rehearsal": "step.model"}
MODULES |= {"checkpoint_files": "saving.files"}


class ReleasedModules:
    """Answers `import plumbing.NAME` from the table."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "plumbing" and module in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in ("compat.second_release", MODULES[module.__name__.removeprefix("plumbing.")]):
            names = vars(importlib.import_module(f"plumbing.{home}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})


sys.meta_path.insert(0, ReleasedModules())
