"""Fills a dataclass from the text of flags, and from saved settings."""

import ast
import csv
import dataclasses
import itertools
import json
import re
import shlex
import typing
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from log_utils import HIDDEN, Record, hide_secrets
from plumbing.messages import fail, require
from plumbing.records import is_same, plain
from plumbing.settings.flags import defaults_of, flag_name
from plumbing.settings.named_values import finder
from plumbing.tensors import map_leaves

Config = TypeVar("Config")
GIVE_AGAIN = "{} held a secret, which is not saved; give it again"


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
            refuse_doubtful_brackets(name, flags[name], values[name])
        elif name in saved and not is_same(saved[name], hide_secrets(plain(default), name)):
            require(HIDDEN not in str(saved[name]), GIVE_AGAIN.format(flag_name(name)))
            values[name] = None if saved[name] is None else convert(name, saved[name], [saved[name]], kinds[name])
        else:
            require(default is not dataclasses.MISSING, f"{flag_name(name)} is required")
    return cls(**values)


def restore_config(cls: type[Config], saved: Record, section: str = "model", **secrets: str) -> Config:
    """The settings as the run of a checkpoint had them. Secrets are not saved, so give those again."""
    require_secrets(cls, secrets, saved)
    return make_config(cls, secrets, saved["config"][section])


def require_secrets(cls: Any, flags: dict[str, str], saved: Record) -> None:
    for name in saved.get("given_secrets", []):
        require(name in flags or name not in defaults_of(cls), GIVE_AGAIN.format(flag_name(name)))


def given_secrets(configs: list[Any]) -> list[str]:
    """The fields whose saved value is hidden, and is not their default."""
    names = []
    for config in configs:
        for name, default in defaults_of(type(config)).items():
            value = plain(getattr(config, name))
            if HIDDEN in str(hide_secrets(value, name)) and not is_same(value, default):
                names.append(name)
    return names


def readings_of(text: str) -> list[Any]:
    """What a flag's text may mean, the likeliest first."""
    literals = []
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literals.append(parse(text))
    values = [list(value) if type(value) is tuple else value for value in literals if type(value) not in (str, bool)]
    rows = csv.reader(without_brackets(text).splitlines(), skipinitialspace=True)
    items = [item.strip() for row in rows for item in row if item.strip()]
    none = [None] if text.lower() == "none" else []
    one_item = [[value] for value in literals]
    return [*none, *values, text, text.lower(), *one_item, items, " ".join(items).split()]


def without_brackets(text: str) -> str:
    """A pair around the whole is the list's. In [CLS],[SEP] each pair is an item's."""
    depths = list(itertools.accumulate((letter in "[({") - (letter in "])}") for letter in text))
    is_enclosed = len(text) > 1 and depths[-1] == 0 and min(depths[:-1]) > 0
    return text[1:-1] if is_enclosed else text


def refuse_doubtful_brackets(name: str, text: str, value: Any) -> None:
    inner = without_brackets(text)
    if inner != text and isinstance(value, (list, tuple, set, frozenset)) and list(value) == [inner]:
        with_brackets = shlex.quote(json.dumps([text]))
        fail(
            f"{flag_name(name)} {text} may be one item with its brackets, or without; write {with_brackets} or {inner}"
        )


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
