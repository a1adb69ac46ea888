"""How each kind of stream is split into shards, and how one shard is opened for one epoch."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from plumbing.data.sources import Loading
from plumbing.job.console import fail
from plumbing.job.seeds import LOADING, SETUP, seed_all

MOST_PIECES = 64  # of a stream that does not say how many shards it has
LARGEST_BLOCK = 64
NOTHING = object()


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


class Shards:
    """A stream that cannot be split, and the base of those that can."""

    why_whole = "has no shard(num_shards, index)"
    can_rewind = True
    is_seeded = True
    has_buffer = False  # for shuffling, which is known to be left out of its state

    def __init__(self, dataset: Any, title: str, loading: Loading) -> None:
        self.dataset = dataset
        self.title = title  # for messages
        self.seed = loading.seed
        # Examples that are read under one seed. More would be cheaper to seed, but wait in memory.
        self.block = min(loading.micro_batch_size, LARGEST_BLOCK)
        self.count = 1
        self.look()

    def look(self) -> None:
        self.start = copy.deepcopy(self.dataset.state_dict()) if has_state(self.dataset) else None

    def for_readers(self, readers: int) -> "Shards":
        """The split that suits so many readers."""
        return self

    def name(self, index: int) -> str:
        return self.title if self.count == 1 else f"shard {index} of {self.count} of {self.title}"

    def open(self, index: int, epoch: int) -> Any:
        """A stream of its own, at its start."""
        seed_all(self.seed, SETUP, LOADING)  # if shard() shuffles, all its calls must agree
        stream = self.pick(index, epoch)
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        return stream

    def pick(self, index: int, epoch: int) -> Any:
        try:
            stream = copy.copy(self.dataset)  # so that reading does not move the original on
        except TypeError:
            stream = self.dataset
        if self.start is not None:
            stream.load_state_dict(copy.deepcopy(self.start))
        return stream


class OwnShards(Shards):
    """A stream with a shard method of the user's."""

    why_whole = "has one shard"

    def look(self) -> None:
        super().look()
        self.count = getattr(self.dataset, "num_shards", None) or self.count_filled_pieces()

    def count_filled_pieces(self) -> int:
        self.count = MOST_PIECES
        return max(1, sum(map(self.is_filled, range(MOST_PIECES))))

    def is_filled(self, index: int) -> bool:
        try:
            return next(iter(self.open(index, 0)), NOTHING) is not NOTHING
        except IndexError:  # as from a wrapped Hugging Face dataset, past its last file
            return False

    def for_readers(self, readers: int) -> Shards:
        """One piece for each: a piece may be endless, and then those behind it would never be read."""
        split = copy.copy(self)
        split.count = min(readers, self.count)
        return split

    def pick(self, index: int, epoch: int) -> Any:
        piece = super().pick(index, epoch).shard(self.count, index)
        if piece is None:
            fail(f"shard() of {self.title} returned None; let it return the stream of that shard")
        return piece


class OneShot(Shards):
    """A generator. What is read before training starts is kept, to be read again."""

    why_whole = "is a generator"
    can_rewind = False

    def look(self) -> None:
        self.kept: list[Any] = []
        self.keeps = True

    def pick(self, index: int, epoch: int) -> Iterator[Any]:
        yield from self.kept[:]
        for item in self.dataset:
            if self.keeps:
                self.kept.append(item)
            yield item


class HuggingFaceShards(Shards):
    """The library has no public way to see the steps that a dataset is made of."""

    why_whole = "has one shard"
    WHOLE_ONLY = {  # noqa: RUF012
        "SkipExamplesIterable": "skip()",  # each shard would skip a share, and not the first examples
        "TakeExamplesIterable": "take()",
        "RepeatExamplesIterable": "repeat()",  # the first shards might never end
    }

    def look(self) -> None:
        # It would sleep for five seconds at the end of each shard of interleaved Parquet files.
        sys.modules["datasets.config"].SLEEP_TIME_ON_THREADS_SHUTDOWN = 0.1  # type: ignore[attr-defined]
        self.count = max(1, self.dataset.num_shards)
        for step in steps_of(self.dataset._ex_iterable):
            if type(step).__name__ in self.WHOLE_ONLY:
                self.keep_whole(self.WHOLE_ONLY[type(step).__name__])
            if type(step).__name__ == "BufferShuffledExamplesIterable":
                self.has_buffer = True
            if is_unseeded(getattr(step, "generator", None)):
                self.is_seeded = False
            stop_hoarding(step)

    def keep_whole(self, cause: str) -> None:
        self.count = 1
        self.why_whole = f"cannot be split after {cause}"

    @property
    def is_interleaved(self) -> bool:
        return any(hasattr(step, "stopping_strategy") for step in steps_of(self.dataset._ex_iterable))

    def name(self, index: int) -> str:
        steps = steps_of(self.pick(index, 0)._ex_iterable)
        arguments = [getattr(step, "kwargs", {}) for step in steps]
        files = [str(file) for given in arguments for file in given.get("base_files", given.get("files", []))]
        return " or ".join(files) if 0 < len(files) <= 4 else super().name(index)

    def pick(self, index: int, epoch: int) -> Any:
        piece = self.dataset.shard(self.count, index)  # even of one: a copy would share its epoch and its state
        for step in steps_of(piece._ex_iterable):
            # shuffle() mixes shards with threads, whose random draws would race with ours. One shard needs none.
            inner: Any = getattr(step, "ex_iterable", None)
            if type(inner).__name__ == "InterleavedShardsExamplesIterable" and inner.num_shards == 1:
                step.ex_iterable = inner.ex_iterable
        return piece


def steps_of(step: Any) -> list[Any]:
    sources = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return [step, *(earlier for source in sources for earlier in steps_of(source))]


def stop_hoarding(step: Any) -> None:
    """By default, Arrow holds the raw bytes of an open Parquet file beside its rows, and many files are open."""
    builder = getattr(getattr(step, "generate_tables_fn", None), "__self__", None)
    config: Any = getattr(builder, "config", None)
    if getattr(config, "fragment_scan_options", NOTHING) is None:
        config.fragment_scan_options = sys.modules["pyarrow.dataset"].ParquetFragmentScanOptions(pre_buffer=False)


def is_unseeded(generator: Any) -> bool:
    """Without a seed, numpy takes 128 bits from the system."""
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    entropy = getattr(seeds, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


class WebShards(Shards):
    """A WebDataset, or another pipeline of that library."""

    why_whole = "has one shard"
    SPLITTERS = ("single_node_only", "split_by_node", "split_by_worker", "check_empty")

    def look(self) -> None:
        source = self.dataset.pipeline[0]
        self.urls: list[str] = []
        if type(source).__name__ != "SimpleShardList":
            self.why_whole = "has no fixed list of shards"
        elif self.dataset.repetitions != 1:
            self.why_whole = "cannot be split after repeat() or with_epoch()"
        elif "islice" in map(function_of, self.dataset.pipeline):
            self.why_whole = "cannot be split after slice()"
        else:
            self.urls = source.urls
            self.count = len(self.urls)

    def name(self, index: int) -> str:
        return self.urls[index] if self.urls else self.title

    def pick(self, index: int, epoch: int) -> Any:
        piece = self.dataset.compose()  # a copy
        stages = [stage for stage in piece.pipeline if function_of(stage) not in self.SPLITTERS]
        piece.pipeline = [seeded(stage, f"{self.seed} {epoch} {index}", epoch) for stage in stages]
        if self.urls:
            piece.pipeline[0] = type(piece.pipeline[0])([self.urls[index]])
        return piece


def function_of(stage: Any) -> str:
    return getattr(getattr(stage, "f", stage), "__name__", "")


def seeded(stage: Any, seed: str, epoch: int) -> Any:
    """A shuffle goes by the clock, or by how often it has run. Here it must go by the place in the run."""
    if type(stage).__name__ == "detshuffle":
        stage = copy.copy(stage)
        stage.epoch = epoch - 1  # it adds one
    elif function_of(stage) == "_shuffle":
        stage = copy.copy(stage)
        stage.kw = stage.kw | {"rng": None, "seed": f"{seed} {stage.kw.get('seed')}"}
    return stage


def is_of(dataset: Any, module: str, name: str) -> bool:
    """It imports nothing: whoever made the dataset has done so."""
    return isinstance(dataset, getattr(sys.modules.get(module), name, ()))


def kind_of(dataset: Any) -> type[Shards]:
    if is_of(dataset, "datasets", "IterableDataset"):
        return HuggingFaceShards
    if is_of(dataset, "webdataset", "DataPipeline"):
        return WebShards
    if hasattr(dataset, "shard"):
        return OwnShards
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset) and not has_state(dataset):
        return OneShot
    return Shards
