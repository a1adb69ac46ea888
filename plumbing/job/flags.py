"""Settings: the dataclasses' fields as flags, and how flags, saved settings and defaults combine."""

import argparse
import dataclasses
import inspect
import io
import math
import re
import shlex
import sys
import typing
from contextlib import suppress
from typing import Any, NoReturn

from log_utils import Record, exclude
from plumbing.job.console import fail, say, warn
from plumbing.job.flag_types import convert, plain, read_dict
from plumbing.job.ranks import WORLD_SIZE

SECTION_NAMES = ("train", "model", "data")
# These belong to the machine or the occasion, so a resume does not take them from the checkpoint.
LAUNCH_SETTINGS = {"out_dir", "init_from", "eval_only", "device", "workers", "timeout"}
AT_LEAST_ONE = ("steps", "batch_size", "micro_batch_size", "keep", "timeout")
NOT_NEGATIVE = """epochs lr warmup_steps decay_fraction weight_decay max_grad_norm ema_decay seed log_every eval_every
save_every keep_every workers skip_bad_steps"""  # a field that a fork adds is its own business
AT_MOST = {"decay_fraction": 1, "ema_decay": 1 - 1e-7, "timeout": 10**8, "batch_size": 10**8}
MOST_MICRO_BATCHES = 10**6  # in one step


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def defaults_of(cls: Any) -> Record:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
        if field.init
    }


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        usage = "%(prog)s [--flag X ...] [@FILE_OF_FLAGS]"
        super().__init__(usage=usage, allow_abbrev=False, conflict_handler="resolve", fromfile_prefix_chars="@")

    def convert_arg_line_to_args(self, arg_line: str) -> list[str]:
        """As a shell splits it: a comment starts only where a word could."""
        line = io.StringIO(arg_line.removeprefix("\ufeff"))
        lexer = shlex.shlex(line, posix=True)
        lexer.whitespace_split = True
        lexer.commenters = ""
        words = []
        while line.getvalue()[line.tell() :].strip()[:1] not in ("", "#"):
            words.append(lexer.get_token() or "")
        return self.with_values_kept(words)

    def with_values_kept(self, words: list[str]) -> list[str]:
        """In `--user @me`, the value is no file."""
        needs_value = {flag for action in self._actions if action.nargs is None for flag in action.option_strings}
        kept: list[str] = []
        for word in words:
            is_value = word.startswith("@") and kept and kept[-1] in needs_value
            kept.append(f"{kept.pop()}={word}" if is_value else word)
        return kept

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; --help lists the flags\n")


def read_flags(sections: Record, argv: list[str] | None = None) -> dict[str, str]:
    """Returns the text of the flags that were given, by field name."""
    parser = Parser()
    for section, cls in sections.items():
        group = parser.add_argument_group(section)
        comments = dict(re.findall(r"^\s+(\w+):.*?  # (.*)", inspect.getsource(cls), re.MULTILINE))
        for name, default in defaults_of(cls).items():
            meaning = cls.__dataclass_fields__[name].metadata.get("help", comments.get(name, ""))
            meaning += " (required)" if default is dataclasses.MISSING else f" (default: {default!r})"
            options: Record = {"nargs": "?", "const": "true"} if isinstance(default, bool) else {}
            group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)  # as sweeps spell it
            group.add_argument(flag_name(name), help=meaning.replace("%", "%%"), metavar="X", **options)
    words = parser.with_values_kept(sys.argv[1:] if argv is None else list(map(str, argv)))
    try:
        given = parser.parse_args(words)
    except (ValueError, RecursionError) as error:
        files = " or ".join(word[1:] for word in words if word.startswith("@"))
        fail(f"cannot read the flags in {files} ({error}); save it as UTF-8, with each quote closed on its line")
    return {name: text for name, text in vars(given).items() if text is not None}


def read_field(value: Any, kind: Any, default: Any) -> Any:
    try:
        converted = convert(value, kind)
    except (ValueError, TypeError, RuntimeError, AttributeError):
        if value != plain(default):
            raise
        return default  # of a type that text cannot make, such as a function
    # An untyped tuple comes back from JSON as a list.
    return default if not isinstance(value, str) and repr(value) == repr(plain(default)) else converted


def make_config(cls: Any, values: Record) -> Any:
    kinds, arguments = typing.get_type_hints(cls), {}
    for name, default in defaults_of(cls).items():
        if name in values:
            try:
                arguments[name] = read_field(values[name], kinds[name], default)
            except (ValueError, TypeError, RuntimeError, AttributeError) as error:
                fail(f"{flag_name(name)} cannot be {values[name]!r}: {error}")
        elif default is dataclasses.MISSING:
            fail(f"{flag_name(name)} is required")
    return cls(**arguments)


def plain_settings(config: Any) -> Record:
    """Paths, enums and the like become text, which make_config turns back."""
    return plain(config)


def merge_settings(cls: Any, saved: Record, flags: Record) -> Record:
    """A flag wins. One for a nested dataclass changes only the fields that it names."""
    values = saved | flags
    for name, default in defaults_of(cls).items():
        if name in flags and dataclasses.is_dataclass(default):
            with suppress(ValueError, TypeError):  # make_config says what is wrong with it
                values[name] = saved.get(name, plain(default)) | read_dict(flags[name])
    return values


def settle_sections(sections: Record, flags: Record, saved: Record) -> list[Any]:
    """A flag wins over a saved setting, which wins over the default. Says where they differ."""
    configs = []
    overruled = {"steps", "epochs"} if flags.keys() & {"steps", "epochs"} else set()  # by the other of the two
    for section, cls in sections.items():
        then = saved.get("config", {}).get(section, {})
        if section == "train":
            then = exclude(*LAUNCH_SETTINGS)(then)
        config = make_config(cls, merge_settings(cls, then, flags))
        now = plain_settings(config)
        for name, default in defaults_of(cls).items():
            if section == "train" and name == "micro_batch_size" and default is None:
                default = math.ceil(config.batch_size / WORLD_SIZE)  # what None stands for
            if name in then and repr(now[name]) != repr(then[name]) and now[name] != then[name]:
                say(f"{flag_name(name)} changes from {then[name]} to {now[name]}")
            elif name in then and name not in {*flags, *overruled} and not is_same(getattr(config, name), default):
                say(f"{flag_name(name)} keeps its saved value {now[name]}, over the default {default!r}")
        check_round_trip(config)
        configs.append(config)
    configs[0].micro_batch_size = fit_micro_batch_size(configs[0], resuming="step" in saved)
    return configs


def is_same(one: Any, other: Any) -> bool:
    with suppress(ValueError, RuntimeError):  # arrays do not compare to one truth value
        if one == other:
            return True
    return type(one) is type(other) and repr(one) == repr(other)


def check_round_trip(config: Any) -> None:
    """Does now what a resume will do with the saved settings."""
    fix = "give the field a plain type, and build the rest from it in model.py or data.py"
    try:
        again = make_config(type(config), plain_settings(config))
    except (SystemExit, Exception) as error:
        warn(f"a resume will not be able to read these settings ({str(error).removeprefix('error: ')}); {fix}")
        return
    for name in defaults_of(type(config)):
        now, then = getattr(config, name), getattr(again, name)
        if not is_same(now, then):
            warn(f"{flag_name(name)} is {now!r}, but a resume will read it as {then!r}; {fix}")


def check_config(cfg: Any) -> Any:
    for name in (*AT_LEAST_ONE, *NOT_NEGATIVE.split()):
        value = vars(cfg).get(name, "")
        low = 1 if name in AT_LEAST_ONE else 0
        high = AT_MOST.get(name, 10**20)
        if type(value) in (int, float) and not low <= value <= high:
            fail(f"{flag_name(name)} cannot be {value}; use a number from {low} to {high:.7g}")
    return cfg


def fit_micro_batch_size(cfg: Any, resuming: bool, processes: int = WORLD_SIZE) -> int:
    """Every rank needs a micro-batch, since its backward pass is what joins the all-reduce."""
    if cfg.batch_size < processes:
        fail(f"{processes} processes need a --batch-size of at least {processes}")
    largest = (cfg.batch_size - 1) // (processes - 1) if processes > 1 else math.inf
    share = int(min(math.ceil(cfg.batch_size / processes), largest))
    size = cfg.micro_batch_size or share
    if cfg.batch_size > size * MOST_MICRO_BATCHES:
        fail(f"a step holds at most {MOST_MICRO_BATCHES:,} micro-batches; raise --micro-batch-size")
    if size <= largest or cfg.eval_only:
        return size
    problem = f"--micro-batch-size {size} makes fewer micro-batches than the {processes} processes"
    if not resuming:
        fail(f"{problem}; use --micro-batch-size {share}")
    say(f"{problem}; it is now {share}, so the random draws differ from here on")
    return share


def is_due(cfg: Any, step: int, *intervals: int) -> bool:
    """At each multiple of an interval, and at the last step. An interval of 0 has no multiples."""
    return step == cfg.steps or any(every and step % every == 0 for every in intervals)
