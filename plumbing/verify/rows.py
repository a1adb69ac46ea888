"""The comparisons. Each returns its first difference, or nothing. Its docstring has its title, and the usual fix."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plumbing.verify.gaps import NOTHING, checkpoints, earliest, logged_gaps, saved_gaps, weights
from plumbing.verify.launching import Crash
from plumbing.verify.runs import STILL, CannotTell, Runs
from plumbing.verify.tolerance import ROUNDING, compare, noise, rounding, unless_noisy

# Runs the script with another seed for build_model alone. Another --seed would change the data and its noise too.
REBUILT = """
import os, random, runpy, sys, numpy, torch
sys.argv.pop(0)
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
import model
def build_model(*arguments, build=model.build_model, **options):
    for seed in torch.manual_seed, numpy.random.seed, random.seed:
        seed(20240607)
    return build(*arguments, **options)
model.build_model = build_model
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def twice(runs: Runs) -> str:
    """The same command twice
    a generator that is not seeded, the order of a set, or kernels that are not deterministic. Draw from the global
    generators, sort the set, or call torch.use_deterministic_algorithms(True)."""
    return earliest(logged_gaps(runs.base, runs.again) + saved_gaps(runs.base, runs.again))


def resumed(runs: Runs) -> str:
    """Stopped and resumed
    a counter, queue, teacher or generator that is not saved, or a model that is copied after the restore. Make it
    a buffer or name it in `state`, and copy a reference right after the model is built."""
    return compare(runs, runs.unbroken, runs.plain_resume)


def rebuilt(runs: Runs) -> str:
    """Loaded into a model built under another seed
    a random tensor in a plain attribute or a buffer that is not persistent, which no checkpoint holds. Use
    register_buffer, or draw it from a generator with a fixed seed of its own."""
    return compare(runs, runs.plain_resume, runs.resume("rebuilt", "-c", REBUILT))


def processes(runs: Runs) -> str:
    """One process against two
    an edit or a buffer that differs by rank, data that splits itself, or another row's fault. Return the whole
    dataset on each rank, and all-reduce what a rank counts. A loss that gathers from all ranks differs by right."""
    if runs.least_processes > 1:
        raise CannotTell("the fork does not run on one process")
    if runs.most_processes == 1:
        raise CannotTell("that needs a batch of two, and two accelerators or --device cpu")
    keys = " ".join(weights(checkpoints(runs.whole)[1]))
    if re.search(r"[._]_?u\b", keys):
        raise CannotTell("spectral norm takes a step in each forward pass of a rank")
    statistics = r"running_|num_batches|^val/" if "running_mean" in keys else NOTHING  # of rank 0's batches alone
    return compare(runs, runs.base, runs.on_two, skip=statistics, rounds=True)


def workers(runs: Runs) -> str:
    """No workers against two
    a file handle that workers share, a dataset's own generator, an example that is changed in place, or a change
    that never reaches the workers. Open files on first use, draw from the global generators, clone the example,
    or give the dataset a set_step(step)."""
    return compare(runs, runs.base, runs.make("workers", workers=2))


def cuts(runs: Runs) -> str:
    """Whole micro-batches against small ones
    a mean over tokens with no "weight" in the output, or a per-example metric beside such a weight. Return
    "weight": the count, or the sum of class weights, and Mean(metric, examples). A loss that compares a batch's
    examples differs by right."""
    if runs.cfg.micro_batch_size == 1:
        raise CannotTell("a micro-batch of 1 cannot be cut")
    small = cut_finely(runs)
    allowed = rounding(runs, small) + noise(runs, logged_gaps)
    gaps = [gap for gap in logged_gaps(runs.whole, small) if gap.size > allowed]
    if not gaps:
        return unless_noisy(runs, gaps)
    changed = [gap for gap in saved_gaps(runs.whole, small) if gap.size > ROUNDING]
    if changed:
        raise CannotTell(f"the model's state depends on the cut, as BatchNorm's does: {earliest(changed)}")
    # Other draws on the same examples show what is random. After small ones, micro-batches have other seeds.
    in_training = [gap for gap in gaps if not gap.text.startswith("val/")]
    if in_training and is_unchanged(runs, small, "renumbered", runs.cfg.seed, skip="^val/"):
        return earliest(in_training)
    has_validation = b'"val/' in (small / "metrics.jsonl").read_bytes()
    if has_validation and is_unchanged(runs, runs.whole, "reseeded", runs.cfg.seed + 1, skip="^(?!val/)"):
        return earliest([gap for gap in gaps if gap not in in_training])
    raise CannotTell("they differ, but so do the draws or the examples; try without dropout and augmentation")


def cut_finely(runs: Runs) -> Path:
    """Halves may hold as many of the labels that count. Single examples differ, but BatchNorm cannot take them."""
    try:
        return runs.make("singles", **STILL, micro_batch_size=1)
    except Crash as crash:
        if 'add "weight"' in str(crash):  # the loop has seen it by itself
            raise
    return runs.make("halves", **STILL, micro_batch_size=math.ceil(runs.cfg.micro_batch_size / 2))


def is_unchanged(runs: Runs, source: Path, name: str, seed: int, skip: str) -> bool:
    """Whether step 2 is the first run's, when it is taken in whole micro-batches after step 1 of `source`."""
    with suppress(Crash):  # the script refuses validation data that the seed has changed
        probe = runs.go_on(source, 1, name, **STILL, micro_batch_size=runs.cfg.micro_batch_size, seed=seed)
        return not any(gap.step == 2 and gap.size > 1e-6 for gap in logged_gaps(runs.whole, probe, skip))
    return False


def unwatched(runs: Runs) -> str:
    """With and without validation and samples
    a validation pass or save_sample that changes an attribute, a cache or a generator that training uses. Change
    such things only `if self.training`."""
    unwatched = runs.make("unwatched", eval_every=0)
    return compare(runs, runs.base, unwatched, skip=r"^(?!train/|grad_norm|model\.|ema\.)")


ROWS = twice, resumed, rebuilt, processes, workers, cuts, unwatched


def judge(row: Callable[[Runs], str], runs: Runs) -> str:
    title, cause = str(row.__doc__).split("\n", 1)
    try:
        difference = row(runs)
    except CannotTell as reason:
        return f"{title}: cannot be told: {reason}"
    except Crash as crash:
        return f"{title}: FAILS: {crash}"
    return f"{title}: FAILS: {difference}. Usually {' '.join(cause.split())}" if difference else f"{title}: holds"
