"""A job's start: its settings, device, processes, folder and starting point, and what its checkpoints say of it."""

import functools
import inspect
import os
import re
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from log_relay import parse_trackers
from log_utils import Record, exclude
from plumbing.job import flags
from plumbing.job.console import fail, fail_together, say
from plumbing.job.devices import amp_dtype, pick_device
from plumbing.job.flag_types import plain
from plumbing.job.folder import RunFolder, choose_out_dir, expand
from plumbing.job.processes import join_processes
from plumbing.job.ranks import RANK, WORLD_SIZE, from_rank_zero
from plumbing.job.watchdog import UNDER_TORCHRUN
from plumbing.saving.files import FORMAT, check_savable
from plumbing.saving.start import load_starting_point, read_origin, refuse_other_script


class Start:
    """The half of a Run that is settled before anything is built."""

    def __init__(self, classes: list[Any], argv: list[str] | None) -> None:
        sections = dict(zip(flags.SECTION_NAMES, classes, strict=True))
        files = [Path(inspect.getfile(cls)) for cls in classes]
        self.command = sys.argv if argv is None else [str(files[0]), *map(str, argv)]
        self.flags = flags.read_flags(sections, argv)
        launch = flags.check_config(flags.make_config(classes[0], self.flags))  # without a checkpoint's settings
        try:
            self.device = pick_device(launch.device)
        except SystemExit as refusal:
            join_processes(torch.device("cpu"), launch.timeout, str(refusal))
            raise
        join_processes(self.device, launch.timeout)
        if launch.out_dir and RANK == 0:
            refuse_other_script(expand(launch.out_dir, "--out-dir"))
        out_dir = from_rank_zero(lambda: choose_out_dir(launch))
        self.folder = RunFolder(out_dir)
        self.saved = load_starting_point(out_dir, launch)
        self.origin: list[Record] = self.saved.get("origin", [])
        self.step: int = self.saved.get("step") or self.saved.get("file_step", 0)  # the one in hand
        self.configs = flags.settle_sections(sections, self.flags | {"out_dir": str(out_dir)}, self.saved)
        self.cfg = cfg = self.configs[0]
        if cfg.eval_only:
            say_other_data(plain(self.configs[2]), self.saved.get("file_data", {}))
        self.trackers = parse_trackers(cfg.trackers) if RANK == 0 and not cfg.eval_only else []
        self.amp_dtype = amp_dtype(cfg.amp, self.device)
        self.autocast: Any = torch.autocast(self.device.type, self.amp_dtype) if self.amp_dtype else nullcontext()
        scripts = [*files[0].parent.glob("*.py"), *files] if RANK == 0 else []
        self.sources = {path.name: path.read_bytes() for path in scripts if path.is_file()}  # now, before any edit
        self.header: Record = {}  # what every checkpoint says of the run, once the data is known

    @functools.cached_property
    def first_weights(self) -> list[Record]:
        """The files that --init-from gave this run, to be loaded in turn."""
        return read_origin(self.origin, self.cfg.init_from)

    def describe_data(self, train: int | None, val: dict[str, int | None], info: Record) -> None:
        self.header = describe(self.configs, train, val, info, self.saved) | {"origin": self.origin}

    def resume_command(self) -> str:
        return resume_command(self.folder.current, self.command)


def say_other_data(now: Record, then: Record) -> None:
    for name, value in then.items():
        if name in now and now[name] != value:
            say(f"the file was trained with {flags.flag_name(name)} {value!r}, and is scored with {now[name]!r}")


def resume_command(out_dir: Path, command: list[str] | None = None) -> str:
    program, *words = command or sys.argv
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(WORLD_SIZE)
    torchrun = f"torchrun --nproc-per-node {WORLD_SIZE}" if one_node else "torchrun [the same options]"
    folder = [] if any(re.match("--out[-_]dir", word) for word in words) else ["--out-dir", str(out_dir)]
    module = getattr(sys.modules["__main__"], "__spec__", None)
    script = ["-m", module.name] if module and [program] == sys.argv[:1] else [program]
    return f"{torchrun if UNDER_TORCHRUN else 'python'} {shlex.join(script + words + folder)}"


def count(length: int | None) -> str:
    return "streamed" if length is None else f"{length:,}"


def describe(configs: list[Any], train: int | None, val: dict[str, int | None], info: Record, saved: Record) -> Record:
    """Checks the data, and returns what every checkpoint says of the run. A collective."""
    if train == 0:
        fail("the training set is empty; check the data's flags and build_datasets")
    examples = [train, *val.values()]
    config = dict(zip(flags.SECTION_NAMES, map(plain, configs), strict=True))
    shared = exclude(*flags.LAUNCH_SETTINGS)(config["train"]) | config["model"]
    shared |= {"examples": examples, "validation sets": list(val)}
    differing = [key for key, value in from_rank_zero(lambda: shared).items() if repr(shared.get(key)) != repr(value)]
    problem = f"rank {RANK} differs from rank 0 in {', '.join(differing)}; give every node the same flags and data"
    fail_together(problem if differing else "")
    check_savable(info)

    sizes = [count(length) + (f" ({split[4:]})" if split != "val" else "") for split, length in val.items()]
    facts = [f", {k} {len(v) if type(v) is list else v}" for k, v in info.items() if type(v) in (int, list)]
    say(f"data: {count(train)} training and {' + '.join(sizes)} validation examples{''.join(facts)}")
    for number, (split, length) in enumerate(val.items()):
        if length == 0 and split == "val":
            say("the validation set is empty, so validation is skipped")
        elif length == 0:
            say(f"{split} is empty, so it is skipped{'' if number else ', and there is no val/loss or best.pt'}")
    if "step" in saved and repr([saved["info"], saved["examples"]]) != repr([info, examples]):
        had = " and ".join(map(count, saved["examples"]))
        say(f"warning: the data has changed since the checkpoint, which had {had}")
    return {"format": FORMAT, "config": config, "info": info, "examples": examples}
