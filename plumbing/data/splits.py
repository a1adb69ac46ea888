"""Gives each dataset of build_datasets its reader."""

import copy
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
    samples: Source  # whose first examples save_sample gets
    info: Record


@contextmanager
def open_splits(cfg: Reading, train_set: Any, val_set: Any, info: Record, collate: Any, stop: Stop) -> Iterator[Splits]:
    """A collective. Leaving it ends the loader's workers."""
    collates = collate if isinstance(collate, Mapping) else {"train": collate, "val": collate}
    require(collates.keys() == {"train", "val"}, 'build_collate must return a function, or one for "train" and "val"')
    datasets = {"train": train_set, **by_split(val_set)}
    indexed = with_hooks({split: dataset for split, dataset in datasets.items() if can_be_indexed(dataset)}, cfg.seed)

    def reader(split: str, collate: Any) -> Source:
        if split in indexed:
            return Batches(cfg, indexed[split], split, collate)
        is_iterable = isinstance(datasets[split], Iterable)
        require(is_iterable, f"the {split} set cannot be read; give it __len__ and __getitem__")
        return Stream(cfg, datasets[split], split, collate, stop.note_progress)

    with closing(reader("train", collates["train"])) as train:
        val = [reader(split, collates["val"]) for split in datasets if split != "train"]
        samples = val[0]
        if samples.length == 0:
            samples = copy.copy(train)
            samples.collate = collates["val"]
        yield Splits(train, val, samples, info)


def by_split(val_set: Any) -> Record:
    """A dict with numbers for keys is one dataset, which those numbers index."""
    if isinstance(val_set, Mapping) and any(isinstance(name, str) for name in val_set):
        return {f"val/{name}": dataset for name, dataset in val_set.items()}
    return {"val": [] if val_set is None else val_set}
