"""How the streams of Hugging Face and WebDataset are split. Neither has a public way to see a stream's steps."""

import copy
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from plumbing.data.streams.shards import MOST_PIECES, OneShot, OwnShards, Shards, has_state
from plumbing.messages import fail

# Each shard would skip or take a share, and not the first examples; or the first shards might never end.
CUTS = ("SkipExamplesIterable", "TakeExamplesIterable")
WHOLE_ONLY = (*CUTS, "RepeatExamplesIterable")
MOST_ROWS = 1024  # of a Parquet file in memory
SPLITTERS = ("single_node_only", "split_by_node", "split_by_worker", "check_empty")
MIXTURES = ("RandomMix", "RoundRobin")
LISTED, RESAMPLED = "SimpleShardList", "ResampledShards"


def kind_of(dataset: Any) -> type[Shards]:
    bases = {(base.__module__.split(".")[0], base.__name__) for base in type(dataset).__mro__}
    if ("datasets", "IterableDataset") in bases:
        return HuggingFaceShards
    if bases & {("webdataset", name) for name in ("DataPipeline", *MIXTURES)}:
        return WebShards
    if hasattr(dataset, "shard"):
        return OwnShards
    is_generator = isinstance(dataset, Iterator) and ("torch", "IterableDataset") not in bases
    return OneShot if is_generator and not has_state(dataset) else Shards


def name_of(step: Any) -> str:
    """Of its function, or else of its class."""
    return getattr(getattr(step, "f", step), "__name__", type(step).__name__)


class HuggingFaceShards(Shards):
    def inspect(self) -> None:
        steps = steps_of(self.dataset._ex_iterable)
        if any(is_unseeded(getattr(step, "generator", None)) for step in steps):
            fail(f"{self.title} has another order in each job; give its shuffle() or interleave_datasets() a seed")
        self.has_buffer = "BufferShuffledExamplesIterable" in map(name_of, steps)
        self.counts_examples = any(map(counts_examples, steps))  # it would count from 0 in each shard
        is_mixture = any(hasattr(step, "stopping_strategy") for step in steps)  # each shard would stop by itself
        is_whole = any(name_of(step) in WHOLE_ONLY for step in steps) or (is_mixture and not self.is_training)
        self.count = 1 if is_whole or self.counts_examples else max(1, self.dataset.num_shards)

    def split_as_version_1(self, count: int) -> None:
        if self.counts_examples and count == self.dataset.num_shards:
            self.count = count

    def name(self, index: int) -> str:
        arguments = [getattr(step, "kwargs", {}) for step in steps_of(self.pick(index, 0)._ex_iterable)]
        files = [str(file) for given in arguments for file in given.get("base_files", given.get("files", []))]
        return " or ".join(files) if 0 < len(files) <= 4 else super().name(index)

    def pick(self, index: int, epoch: int) -> Any:
        piece = self.dataset.shard(self.count, index)  # even of one: a copy would share its epoch and its state
        for step in steps_of(piece._ex_iterable):
            # shuffle() mixes shards with threads, whose random draws would race with ours. One shard needs none.
            inner: Any = getattr(step, "ex_iterable", None)
            if name_of(inner) == "InterleavedShardsExamplesIterable" and inner.num_shards == 1:
                step.ex_iterable = inner.ex_iterable
            if name_of(step) in CUTS or (counts_examples(step) and self.count == 1):
                keep_order(inner)
            if "row_groups_list" in getattr(step, "kwargs", {}) and hasattr(step.generate_tables_fn, "__self__"):
                step.generate_tables_fn = partial(read_parquet, step.generate_tables_fn.__self__)
                step._sleep_on_threads_shutdown = False  # for five seconds, at the end of each shard of a mixture
        return piece


def steps_of(step: Any) -> list[Any]:
    sources = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return [step, *(earlier for source in sources for earlier in steps_of(source))]


def counts_examples(step: Any) -> bool:
    """batch(by_column=...) asks for indices too, but does not depend on where they start."""
    return getattr(step, "with_indices", False) and not getattr(step, "is_batch_accumulate_arrow_table_function", False)


def keep_order(source: Any) -> None:
    """If set_epoch shuffled what a split is cut from, the held-out part would be trained on."""
    for step in steps_of(source):
        step.shift_rngs = step.shuffle_data_sources = lambda _, step=step: step


def is_unseeded(generator: Any) -> bool:
    """Without a seed, numpy takes 128 bits from the system."""
    seeds: Any = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return isinstance(getattr(seeds, "entropy", None), int) and seeds.entropy >= 2**64


def read_parquet(builder: Any, files: list[str], row_groups_list: list[Any]) -> Iterator[Any]:
    """The library's reader runs ahead until a whole file is in memory, and many files are open."""
    library, config = sys.modules[builder._generate_tables.__module__], builder.config  # its open() takes URLs
    if config.filters is not None or config.fragment_scan_options or config.on_bad_files != "error":
        yield from builder._generate_tables(files, row_groups_list)
        return
    for index, (path, row_groups) in enumerate(zip(files, row_groups_list, strict=True)):
        with library.open(path, "rb") as file:
            reader = library.pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            rows = reader.metadata.row_group(0).num_rows if reader.num_row_groups else 0
            size = config.batch_size or min(rows, MOST_ROWS) or MOST_ROWS
            for number, batch in enumerate(reader.iter_batches(size, row_groups, config.columns, use_threads=False)):
                yield library.Key(index, number), builder._cast_table(library.pa.Table.from_batches([batch]))


class WebShards(Shards):
    """A WebDataset, another pipeline of that library, or a mixture of them."""

    is_whole = False
    enters_mixtures = True

    def inspect(self) -> None:
        self.count = sys.maxsize
        self.inspect_part(self.dataset)

    def inspect_part(self, part: Any) -> None:
        if name_of(part) in (*MIXTURES, RESAMPLED) and not self.is_training:  # each shard would stop by itself
            self.keep_whole()
        elif name_of(part) in MIXTURES:
            self.is_in_pieces = True
            for source in part.datasets:
                self.inspect_part(source)
        elif hasattr(part, "pipeline"):
            self.inspect_part(part.pipeline[0])
            if part.repetitions != 1 and name_of(part.pipeline[0]) != RESAMPLED and not self.is_in_pieces:
                self.keep_whole()  # repeat() or with_epoch()
            if "islice" in map(name_of, part.pipeline):
                self.keep_whole()
        elif name_of(part) == RESAMPLED and self.is_in_pieces:  # each piece draws from all its shards
            self.count = min(self.count, MOST_PIECES)
        elif name_of(part) in (LISTED, RESAMPLED):
            self.urls = part.urls
            self.count = min(self.count, len(part.urls))
        else:  # it has no fixed list of shards
            self.keep_whole()

    def keep_whole(self) -> None:
        self.count = 1
        self.is_whole = True

    def split_as_version_1(self, count: int) -> None:
        if count == 1 and self.is_in_pieces:
            self.keep_whole()
            self.enters_mixtures = False

    def name(self, index: int) -> str:
        return super().name(index) if self.is_whole or self.is_in_pieces else self.urls[index]

    def pick(self, index: int, epoch: int) -> Any:
        return self.piece_of(self.dataset, index, epoch, f"{self.seed} {epoch} {index}")

    def piece_of(self, part: Any, index: int, epoch: int, seed: str) -> Any:
        piece = copy.copy(part) if name_of(part) in (*MIXTURES, RESAMPLED) or hasattr(part, "pipeline") else part
        if name_of(part) in MIXTURES and self.enters_mixtures:
            piece.datasets = [self.piece_of(each, index, epoch, f"{seed} {n}") for n, each in enumerate(part.datasets)]
        elif hasattr(part, "pipeline"):
            source, *stages = (stage for stage in part.pipeline if name_of(stage) not in SPLITTERS)
            piece.pipeline = [self.piece_of(source, index, epoch, seed), *with_seeds(stages, seed, epoch)]
            if not (self.is_whole or self.is_in_pieces):
                piece.repetitions = 1
        elif name_of(part) == RESAMPLED and (self.is_whole or self.is_in_pieces):
            piece.deterministic, piece.worker_seed = True, partial(zlib.crc32, seed.encode())
        elif name_of(part) in (LISTED, RESAMPLED) and not self.is_whole:  # the lanes do the resampling
            piece = sys.modules[part.__module__].SimpleShardList(part.urls[index :: self.count])
        return piece


def with_seeds(stages: list[Any], seed: str, epoch: int) -> Iterator[Any]:
    """A shuffle goes by the clock, or by how often it has run. Here it must go by the place in the run."""
    for position, stage in enumerate(stages):
        if name_of(stage) == "detshuffle":
            stage = copy.copy(stage)
            stage.epoch = epoch - 1  # it adds one
        elif name_of(stage) == "_shuffle":
            own_seed = stage.kw.get("seed")
            if own_seed is None or "islice" not in map(name_of, stages[position:]):  # or a split would move
                stage = copy.copy(stage)
                stage.kw = stage.kw | {"rng": None, "seed": f"{seed} {own_seed}"}
        yield stage
