"""These tests are about the template's own model.py and data.py, so a fork that has replaced one skips them."""

import importlib

import pytest

from harness import MARKS, ROOT


def import_shipped(name):
    if MARKS[name] not in (ROOT / f"{name}.py").read_text(encoding="utf-8"):
        pytest.skip(f"this fork has its own {name}.py", allow_module_level=True)
    return importlib.import_module(name)
