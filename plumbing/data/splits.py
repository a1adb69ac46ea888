"""Gives each dataset of build_datasets its reader."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from log_utils import Record
from plumbing.data.batches import Batches
from plumbing.data.epochs import with_hooks
from plumbing.data.indexed import can_be_indexed
from plumbing.data.sources import Reading, Source
from plumbing.data.streams.stream import Stream
from plumbing.job.stopping import Stop
from plumbing.messages import require


class Splits(NamedTuple):
    train: Source
    val: list[Source]
    info: Record


@contextmanager
def open_splits(cfg: Reading, train_set: Any, val_set: Any, info: Record, collate: Any, stop: Stop) -> Iterator[Splits]:
    """A collective. Leaving it ends the loader's workers."""
    datasets = {"train": train_set, **by_split(val_set)}
    indexed = with_hooks({split: dataset for split, dataset in datasets.items() if can_be_indexed(dataset)}, cfg.seed)
    sources: list[Source] = []
    for split, dataset in datasets.items():
        if split in indexed:
            sources.append(Batches(cfg, indexed[split], split, collate))
        else:
            require(isinstance(dataset, Iterable), f"the {split} set cannot be read; give it __len__ and __getitem__")
            sources.append(Stream(cfg, dataset, split, collate, stop.note_progress))
    train, *val = sources
    with closing(train):
        yield Splits(train, val, info)


def by_split(val_set: Any) -> Record:
    """A dict with numbers for keys is one dataset, which those numbers index."""
    if isinstance(val_set, Mapping) and any(isinstance(name, str) for name in val_set):
        return {f"val/{name}": dataset for name, dataset in val_set.items()}
    return {"val": [] if val_set is None else val_set}
