"""Reads the command line, and files of flags."""

import argparse
import dataclasses
import inspect
import itertools
import re
import shlex
from typing import Any

from log_utils import Record, hide_secrets
from plumbing.messages import fail, require
from plumbing.records import is_same

MOST_FLAGS_FILES = 16
MOST_FLAGS_BYTES = 2**16  # in all of them


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def defaults_of(cls: Any) -> Record:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
        if field.init
    }


def read_flags(sections: dict[str, Any], words: list[str]) -> dict[str, str]:
    """Returns the text of the flags that were given, by field name. Each section is a dataclass."""
    refuse_two_defaults(sections)
    usage = "%(prog)s [--flag X ...] [@FILE_OF_FLAGS]"
    parser = argparse.ArgumentParser(usage=usage, allow_abbrev=False, conflict_handler="resolve")
    takes_a_value = set()
    for section, cls in sections.items():
        group = parser.add_argument_group(section)
        comments = dict(re.findall(r"^\s+(\w+):.*?  # (.*)", inspect.getsource(cls), re.MULTILINE))
        for name, default in defaults_of(cls).items():
            meaning = cls.__dataclass_fields__[name].metadata.get("help", comments.get(name, ""))
            shown = hide_secrets(default, name)
            meaning += " (required)" if default is dataclasses.MISSING else f" (default: {shown!r})"
            options: Record = {"nargs": "?", "const": "true"} if isinstance(default, bool) else {}
            group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)  # as sweeps spell it
            group.add_argument(flag_name(name), help=meaning.replace("%", "%%"), metavar="X", **options)
            takes_a_value |= set() if options else {f"--{name}", flag_name(name)}
    given, unknown = parser.parse_known_args(with_flags_files(words, takes_a_value))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(hide_secrets(unknown))}; --help lists the flags")
    return {name: text for name, text in vars(given).items() if text is not None}


def refuse_two_defaults(sections: dict[str, Any]) -> None:
    """A field that two dataclasses share is one flag, with one value."""
    for one, other in itertools.combinations(sections.values(), 2):
        ours, theirs = defaults_of(one), defaults_of(other)
        for name in [name for name in ours if name in theirs]:
            is_required = any(default is dataclasses.MISSING for default in (ours[name], theirs[name]))
            problem = f"{one.__name__} and {other.__name__} share the flag {flag_name(name)}, but not its default"
            require(is_required or is_same(ours[name], theirs[name]), f"{problem}; make them equal, or rename one")


def with_flags_files(words: list[str], takes_a_value: set[str]) -> list[str]:
    """Puts each @file's words in its place, split as by a shell. In `--user @me`, the value is no file."""
    expanded: list[str] = []
    waiting = words[::-1]
    files_left, bytes_left = MOST_FLAGS_FILES, MOST_FLAGS_BYTES
    while waiting:
        word = waiting.pop()
        if not word.startswith("@") or (expanded and expanded[-1] in takes_a_value):
            expanded.append(word)
            continue
        try:
            with open(word[1:], "rb") as file:
                content = file.read(bytes_left + 1)
            files_left -= 1
            bytes_left -= len(content)
            limit = f"{MOST_FLAGS_FILES} files and {MOST_FLAGS_BYTES:,} bytes in all"
            require(min(files_left, bytes_left) >= 0, f"with {word}, the flags files pass their limit of {limit}")
            for line in reversed(content.decode("utf-8-sig").splitlines()):
                before_comment = re.match(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<=\S)#|[^#])*+""", line)
                waiting += reversed(shlex.split(before_comment[0] if before_comment else ""))
        except (OSError, ValueError) as error:
            fail(f"cannot read the flags in {word[1:]} ({error}); it must be UTF-8, with each quote closed on its line")
    return expanded
