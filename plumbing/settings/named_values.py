"""Flags whose values go by a name: an enum's member, a torch.dtype or a torch.device."""

import dataclasses
import enum
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def finder(kind: Any) -> Callable[[Any], Any]:
    """Returns a function that turns a name into the value of that field's type, and leaves all else as it is."""
    kinds = types_in(kind)
    named: dict[str, Any] = {}
    for each in kinds:
        if isinstance(each, type) and issubclass(each, enum.Enum):
            named |= {name.lower(): member for name, member in each.__members__.items()}
    if torch.dtype in kinds:
        named |= {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

    def find(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        if torch.device in kinds:
            with suppress(RuntimeError):
                return torch.device(text)
        return named.get(text.lower().removeprefix("torch."), text)

    return find


def types_in(kind: Any) -> list[Any]:
    inner = typing.get_type_hints(kind).values() if dataclasses.is_dataclass(kind) else typing.get_args(kind)
    return [kind, *(each for part in inner for each in types_in(part))]
