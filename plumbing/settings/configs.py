"""Fills a dataclass from the text of flags, and from saved settings."""

import ast
import csv
import dataclasses
import json
import re
import typing
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from log_utils import HIDDEN, Record, hide_secrets
from plumbing.messages import fail, require
from plumbing.records import is_same, plain
from plumbing.settings.flags import defaults_of, flag_name
from plumbing.settings.named_values import finder
from plumbing.tensors import map_leaves


def make_config(cls: Any, flags: dict[str, str], saved: Record) -> Any:
    """A flag wins over a saved setting, which wins over the default."""
    kinds = typing.get_type_hints(cls, include_extras=True)
    values = {}
    for name, default in defaults_of(cls).items():
        if name in flags:
            readings = [flags[name]] if kinds[name] is Any else readings_of(flags[name])
            if dataclasses.is_dataclass(default) and isinstance(readings[0], dict):  # it changes the fields it names
                readings = [saved.get(name, plain(default)) | readings[0]]
            values[name] = convert(name, flags[name], readings, kinds[name])
        elif name in saved and not is_same(saved[name], hide_secrets(plain(default), name)):
            is_hidden = HIDDEN in str(saved[name])
            require(not is_hidden, f"{flag_name(name)} held a secret, which is not saved; give it again")
            values[name] = None if saved[name] is None else convert(name, saved[name], [saved[name]], kinds[name])
        else:
            require(default is not dataclasses.MISSING, f"{flag_name(name)} is required")
    return cls(**values)


def readings_of(text: str) -> list[Any]:
    """What a flag's text may mean, the likeliest first."""
    literals = []
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literals.append(parse(text))
    values = [list(value) if type(value) is tuple else value for value in literals if type(value) not in (str, bool)]
    rows = csv.reader(re.sub(r"^[\[({](.*)[\])}]$", r"\1", text).splitlines(), skipinitialspace=True)
    items = [item.strip() for row in rows for item in row if item.strip()]
    none = [None] if text.lower() == "none" else []
    one_item = [[value] for value in literals]
    return [*none, *values, text, text.lower(), *one_item, items, " ".join(items).split()]


def convert(name: str, given: Any, readings: list[Any], kind: Any) -> Any:
    """The first reading that fits the field's type."""
    adapter = TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True, extra="forbid"))
    if re.search(r"'(enum|is-instance)'", str(adapter.core_schema)):  # pydantic knows no such value by its name
        readings = [*readings, *map_leaves(finder(kind), readings)]
    errors = []
    for reading in readings:
        try:
            return adapter.validate_python([reading])[0]
        except ValidationError as error:
            errors += error.errors()
    cause = " ".join([*(f"{key}:" for key in errors[0]["loc"] if isinstance(key, str)), errors[0]["msg"]])
    fail(f"{flag_name(name)} cannot be {hide_secrets(given, name)!r:.200}: {cause}")
