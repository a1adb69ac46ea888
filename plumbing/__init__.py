"""What every run needs and nobody edits. train.py calls these files, and none of them drives the loop."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any


def released_names(train: dict[str, Any]) -> Callable[[str], Any]:
    """A module's __getattr__ that finds, in compat.py, the names that train.py once defined itself."""

    def find(name: str) -> Any:
        wanted = name == "__all__" or not name.startswith("_")
        if wanted and importlib.util.find_spec("plumbing.compat.first_release"):
            names = importlib.import_module("plumbing.compat.first_release").names_for(train)
            if name in names:
                train[name] = names[name]
                return names[name]
        raise AttributeError(f"module 'train' has no attribute {name!r}")

    return find


importlib.import_module("plumbing.compat")
