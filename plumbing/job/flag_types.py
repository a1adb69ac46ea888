"""Turns a flag's text or a saved setting into its field's type, and a setting into plain JSON."""

import ast
import collections.abc
import csv
import dataclasses
import datetime
import decimal
import enum
import json
import math
import os
import typing
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal

import torch

TRUTH_WORDS = {"true": True, "false": False, "1": True, "0": False}
COLLECTIONS: dict[Any, Any] = {
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    collections.abc.Sequence: list,
    collections.abc.Iterable: list,
}


def plain(value: Any) -> Any:
    """What JSON and a checkpoint can hold, in a spelling that `convert` reads."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, collections.abc.Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(map(plain, value), key=repr)  # their own order differs between processes
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "__qualname__"):  # a function or a class, whose text would hold its address
        return f"{value.__module__}.{value.__qualname__}"
    return json.loads(json.dumps(value, default=str))


def convert(value: Any, kind: Any) -> Any:
    """Gives a flag's text, or a saved setting, the type of its field. Raises ValueError or TypeError."""
    origin, options = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        return convert_union(value, options)
    if origin is Any or value is None:
        return value
    if origin in COLLECTIONS:
        return COLLECTIONS[origin](convert_items(value, options or (Any, ...), fixed=origin is tuple))
    if origin in (dict, collections.abc.Mapping):
        key_kind, item_kind = options or (Any, Any)
        return {convert(key, key_kind): convert(item, item_kind) for key, item in read_dict(value).items()}
    if not isinstance(origin, type):
        return convert_literal(value, options) if origin is Literal else convert(value, origin.__supertype__)
    if dataclasses.is_dataclass(origin):
        return origin(**convert_fields(read_dict(value), origin))
    if issubclass(origin, enum.Enum):
        return choose(value, {str(word): member for member in origin for word in (member.name, plain(member))})
    if issubclass(origin, tuple) and hasattr(origin, "_fields"):
        kinds = typing.get_type_hints(origin)
        return origin(*convert_items(value, tuple(kinds.get(name, Any) for name in origin._fields), fixed=True))
    return convert_text(value, origin) if isinstance(value, str) else value


def convert_text(text: str, kind: Any) -> Any:
    if kind is bool:
        return choose(text, TRUTH_WORDS)
    if kind is int:
        return whole_number(text)
    if kind is torch.dtype:
        dtype = getattr(torch, text.removeprefix("torch."), None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError("name a torch.dtype, such as float32")
        return dtype
    if kind in (datetime.date, datetime.datetime, datetime.time):
        return kind.fromisoformat(text)
    if kind is type or kind is collections.abc.Callable:
        raise ValueError("text cannot name a class or a function; choose it in the code")
    return kind(text)


def convert_union(value: Any, options: tuple[Any, ...]) -> Any:
    """The first option that takes it."""
    if NoneType in options and str(value).lower() == "none":
        return None
    *others, last = (option for option in options if option is not NoneType)
    if not isinstance(value, str) and type(value) in options:
        return value
    for option in others:
        is_scalar = (typing.get_origin(option) or option) in (bool, int, float, str)
        if not (is_scalar and isinstance(value, (list, dict))):
            with suppress(ValueError, TypeError):
                return convert(value, option)
    return convert(value, last)


def convert_literal(value: Any, options: tuple[Any, ...]) -> Any:
    return choose(value, {str(option): option for option in options}) if isinstance(value, str) else value


def choose(value: Any, choices: dict[str, Any]) -> Any:
    if str(value) in choices:
        return choices[str(value)]
    for word, choice in choices.items():
        if word.lower() == str(value).lower():
            return choice
    raise ValueError(f"choose from {', '.join(choices)}")


def whole_number(text: str) -> int:
    """Also 1e5 and 2.5e3, read exactly."""
    with suppress(ValueError):
        return int(text)
    if math.isfinite(float(text)):
        number = decimal.Decimal(text)
        if number == int(number):
            return int(number)
    raise ValueError("it is not a whole number")


def convert_fields(values: dict[str, Any], cls: Any) -> dict[str, Any]:
    kinds = typing.get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    if unknown := values.keys() - fields.keys():
        raise ValueError(f"{min(unknown)} is none of {', '.join(fields)}")
    return {name: convert(value, kinds[name]) for name, value in values.items() if fields[name].init}


def read_dict(value: Any) -> dict[Any, Any]:
    """JSON, or Python's spelling, which is how a sweep passes one."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                value = parse(value)
                break
    if not isinstance(value, dict):
        raise ValueError("""write it like '{"name": 1}'""")
    return value


def convert_items(value: Any, kinds: tuple[Any, ...], fixed: bool) -> list[Any]:
    fixed = fixed and ... not in kinds
    items = value
    if isinstance(value, str):
        items = split_items(value)
        words = [word for item in items for word in item.split()]
        has_text = any(may_hold_spaces(kind) for kind in kinds if kind is not ...)
        if not has_text or (fixed and len(items) != len(kinds) == len(words)):
            items = words
    if not fixed or len(items) != len(kinds):
        kinds = kinds[:1] * len(items)
    return [convert(item, kind) for item, kind in zip(items, kinds, strict=True)]


def may_hold_spaces(kind: Any) -> bool:
    """Between numbers a space parts two items. In a prompt or a path it belongs to the item."""
    origin, options = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        return any(map(may_hold_spaces, options))
    if origin is Literal:
        return any(" " in str(option) for option in options)
    is_path = isinstance(origin, type) and issubclass(origin, os.PathLike)
    return is_path or origin in (str, Any, dict, *COLLECTIONS) or dataclasses.is_dataclass(origin)


def split_items(text: str) -> list[str]:
    """The text of each item, from Python's spelling of a list or from a row of CSV."""
    text = text.strip()
    if text.startswith(("[", "(", "{", "'", '"')):
        with suppress(SyntaxError):
            match ast.parse(text, mode="eval").body:
                case ast.List(elts=nodes) | ast.Tuple(elts=nodes) | ast.Set(elts=nodes):
                    return [text_of(node, text) for node in nodes]
                case ast.Constant(value=str(item)):
                    return [item]
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [item.strip() for row in rows for item in row if item.strip()]


def text_of(node: ast.expr, source: str) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return ast.get_source_segment(source, node) or ""
