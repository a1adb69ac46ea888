"""Names an indexed dataset that differs between the ranks, or draws from a generator that the loop cannot seed."""

from contextlib import suppress
from functools import partial

from plumbing.data.indexed import Indexed, MicroBatchReader
from plumbing.job.console import warn
from plumbing.job.nested import fingerprint
from plumbing.job.ranks import WORLD_SIZE, from_every_rank
from plumbing.job.seeds import SETUP
from plumbing.job.workers import where_it_is_read

EXAMPLES = 8
SECONDS = 10  # for a worker to read them twice


def check_examples(source: Indexed) -> None:
    """A collective. Where a trial could leave a trace, one process leaves this to plumbing.verify."""
    workers = source.loading.workers
    awaits_its_place = source.reader.with_epoch or source.reader.with_step
    if WORLD_SIZE == 1 and (awaits_its_place or not workers):
        return
    ranks = from_every_rank(where_it_is_read(source.title, workers, partial(read_twice, source.reader), SECONDS))
    if None in ranks:
        return
    if any(once != again for once, again in ranks):
        warn(
            f"the same example of {source.title} loads differently from the same seed, so the dataset, a transform or "
            "the collate function has a random generator of its own. Loader workers repeat its draws, and a resume is "
            "not exact. Use the global generators, or seed it for each example from random.getrandbits(32)."
        )
    elif any(theirs != ranks[0] for theirs in ranks):
        warn(
            f"{source.title} has other examples on other ranks, so some would be missed and others come twice. Build "
            "the same one on each: sort file lists and sets, seed any shuffle, and do not split it by rank."
        )


def read_twice(reader: MicroBatchReader) -> list[list[int]] | None:
    length = len(reader.dataset)
    indices = range(0, length, length // EXAMPLES + 1)
    with suppress(Exception, SystemExit):  # training will meet it, and say it
        return [[fingerprint(reader[SETUP - index, [index]]) for index in indices] for _ in range(2)]
    return None
