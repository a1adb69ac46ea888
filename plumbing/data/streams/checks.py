"""What splitting and resuming rest on, checked on a stream's first examples.

Examples are compared field by field: augmentation from a generator of its own changes the picture, but not the label.
"""

from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

from plumbing.data.streams.cursor import START, Cursor, first_examples, unreadable
from plumbing.data.streams.shards import OneShot, Shards
from plumbing.digests import digest, fields_of
from plumbing.messages import fail

EXAMPLES = 32
Column = tuple[int, ...]  # one field's digest in each example


class Traits(NamedTuple):
    shards: int
    length: int | None  # what its __len__ says
    columns: list[Column | None]  # None for a field that differs at each reading
    has_exact_state: bool


def columns_of(items: list[Any]) -> list[Column]:
    rows = ([digest(field, may_move=True) for field in fields_of(item)] for item in items)
    return list(zip_longest(*rows, fillvalue=0))


def examine(shards: Shards) -> Traits:
    length = None
    try:
        shards.count = shards.find_count()
        with suppress(TypeError, NotImplementedError):
            length = len(shards.dataset) if shards.is_training else None
    except Exception as error:
        raise unreadable(shards.title, error) from error

    once = columns_of(first_examples(shards, EXAMPLES))
    again = columns_of(first_examples(shards, EXAMPLES))
    if once and not again:
        fail(f"{shards.title} is empty at a second reading; let its __iter__ start it afresh")
    if shards.is_training and not once:
        fail(f"{shards.title} is empty; check its files and its filters")
    if shards.is_training and is_reordered(once, again):
        fail(
            f"{shards.title} comes in another order at each reading, so it can be neither split nor resumed; "
            "shuffle with a seed, or with the global generators"
        )
    columns = [first if first == second else None for first, second in zip_longest(once, again)]
    return Traits(shards.count, length, columns, shards.is_training and has_exact_state(shards, columns))


def is_reordered(once: list[Column], again: list[Column]) -> bool:
    """Has an example come again, in another place? Among examples that are not all different, that may be chance."""
    places = {example: place for place, example in enumerate(zip(*once, strict=True))}
    has_moved = any(places.get(example, place) != place for place, example in enumerate(zip(*again, strict=True)))
    return has_moved and len(places) == len(once[0])


def has_exact_state(shards: Shards, columns: list[Column | None]) -> bool:
    """A state that leaves out a buffer would lose its examples at each resume."""
    if shards.has_buffer or isinstance(shards, OneShot):
        return False
    cursor = Cursor(shards, 0, 0, mark_every=1)
    cursor.take(shards.block)
    following = cursor.take(1)
    mark = cursor.mark
    if mark == START:  # it has no state, or this shard is too short to tell; a resume checks one example anyway
        return True
    expected = columns_of(following + cursor.take(EXAMPLES - 1))
    try:
        resumed = columns_of(Cursor(shards, 0, 0, mark).take(EXAMPLES))
    except SystemExit:
        return False
    return all(one == other for one, other, steady in zip_longest(expected, resumed, columns) if steady)


def is_same_everywhere(shards: Shards, ranks: list[Traits]) -> bool:
    if len({(traits.shards, traits.length) for traits in ranks}) > 1:
        return False
    fields = zip_longest(*(traits.columns for traits in ranks), fillvalue=())
    steady: list[set[Any]] = [set(field) for field in fields if None not in field]
    agreed = [column for column, *others in steady if not others]
    # A generator has no second reading to show which fields are augmented, so one telling field must do.
    if isinstance(shards, OneShot) and any(len(set(column)) > 1 for column in agreed):
        return True
    return len(agreed) == len(steady)
