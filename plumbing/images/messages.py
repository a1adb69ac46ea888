"""Errors and warnings. They name files, and a file's name may hold codes that a terminal would obey."""

import sys
from typing import NoReturn


def as_text(message: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message)


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {as_text(message)}")


def warn(message: str) -> None:
    print(f"warning: {as_text(message)}", file=sys.stderr)  # from any rank or worker, since each reads other images
