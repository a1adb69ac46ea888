"""Every kind of stream, over the numbered examples in a folder of shards, as a data.py for the loop tests' model."""

import functools
import importlib.util
import io
import json
import os
import random
import tarfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset

LONGEST = 6
EACH_ONCE = "all_exhausted_without_replacement"
need = importlib.import_module  # a test puts pytest.importorskip here


@dataclass
class DataConfig:
    kind: str = "plain"
    val_kind: str = ""  # empty: the same; several, with commas: named sets


def write_shards(folder, sizes, first=0):
    """Consecutive numbers, as JSONL and tar, and as Parquet if that can be written."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        numbers = list(range(first, first + size))
        first += size
        stem = folder / f"{index:03d}"
        stem.with_suffix(".jsonl").write_text("".join(json.dumps({"number": n}) + "\n" for n in numbers))
        if importlib.util.find_spec("pyarrow"):
            table = need("pyarrow").table({"number": np.array(numbers, np.int64)})
            need("pyarrow.parquet").write_table(table, stem.with_suffix(".parquet"), row_group_size=7)
        with tarfile.open(stem.with_suffix(".tar"), "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(str(number))
                archive.addfile(member, io.BytesIO(str(number).encode()))


def damage(path):
    if path.suffix == ".jsonl":
        path.write_text(path.read_text() + json.dumps({"number": 1})[:-3] + "\n")
    else:
        path.write_bytes(path.read_bytes()[: 1024 * 20 + 513 if path.suffix == ".tar" else 100])


def files(folder, suffix):
    return tuple(sorted(map(str, Path(folder).glob(f"*.{suffix}"))))


def read_lines(paths):
    seconds = float(os.environ.get("SECONDS_FOR_AN_EXAMPLE", 0))
    for path in paths:
        for line in Path(path).read_text().splitlines():
            if seconds:
                time.sleep(seconds)
            yield json.loads(line)


@dataclass
class Bare:
    paths: list

    def __iter__(self):
        for item in read_lines(self.paths):
            yield item | {"noise": random.random() + np.random.rand() + torch.rand(()).item()}


class Plain(Bare, IterableDataset):
    def __iter__(self):
        """It splits itself among workers, as torch's documentation says that it should."""
        worker = torch.utils.data.get_worker_info()
        return Bare.__iter__(Bare(self.paths[worker.id :: worker.num_workers] if worker else self.paths))


class Sharded(Bare):
    def shard(self, num_shards, index):
        return replace(self, paths=self.paths[index::num_shards])


@dataclass
class Stateful(Sharded):
    """It goes on from where it is, so it is empty once it has ended."""

    position: int = 0

    def __iter__(self):
        for item in list(read_lines(self.paths))[self.position :]:
            self.position += 1
            yield item | {"noise": random.random()}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Endless(Bare):
    def __iter__(self):
        while True:
            yield from super().__iter__()


@functools.cache
def hugging_face(paths):
    datasets = need("datasets")
    datasets.config.HF_HUB_OFFLINE = True
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    kind = "parquet" if paths[0].endswith("parquet") else "json"
    cache = str(Path(paths[0]).parent / "cache")
    return datasets.load_dataset(kind, data_files=list(paths), split="train", streaming=True, cache_dir=cache)


def interleaved(folder, **options):
    paths = files(folder, "jsonl")
    return need("datasets").interleave_datasets([hugging_face(paths[::2]), hugging_face(paths[1::2])], **options)


def web(folder, part=slice(None), **options):
    return need("webdataset").WebDataset(list(files(folder, "tar")[part]), **{"shardshuffle": False} | options)


def web_mixture(folder, probs=None, longest=False, **options):
    """Of the shards with even and with odd numbers."""
    sources = [web(folder, slice(start, None, 2), **options).map(from_tar) for start in (0, 1)]
    return need("webdataset").RandomMix(sources, probs, longest)


def from_tar(sample):
    return {"number": int(sample["cls"])}


def add_index(item, index):
    return {"noise": index}


def add_noise(item):
    return {"noise": random.random()}


KINDS = {
    "bare": lambda folder: Bare(files(folder, "jsonl")),
    "plain": lambda folder: Plain(files(folder, "jsonl")),
    "sharded": lambda folder: Sharded(files(folder, "jsonl")),
    "stateful": lambda folder: Stateful(files(folder, "jsonl")),
    "generator": lambda folder: iter(Bare(files(folder, "jsonl"))),
    "endless": lambda folder: Endless(files(folder, "jsonl")),
    "list": lambda folder: list(read_lines(files(folder, "jsonl"))),
    "jsonl": lambda folder: hugging_face(files(folder, "jsonl")),
    "parquet": lambda folder: hugging_face(files(folder, "parquet")),
    "map": lambda folder: KINDS["jsonl"](folder).map(add_noise),
    "batched_map": lambda folder: KINDS["parquet"](folder).map(lambda rows: rows, batched=True, batch_size=11),
    "filter": lambda folder: KINDS["jsonl"](folder).filter(lambda item: item["number"] % 3),
    "shuffle": lambda folder: KINDS["parquet"](folder).map(add_noise).shuffle(seed=1, buffer_size=20),
    "interleave": lambda folder: interleaved(folder, stopping_strategy=EACH_ONCE),
    "mixture": lambda folder: interleaved(folder, probabilities=[0.6, 0.4], seed=3, stopping_strategy=EACH_ONCE),
    "indices": lambda folder: KINDS["jsonl"](folder).map(add_index, with_indices=True),
    "tar": lambda folder: web(folder).map(from_tar),
    "shuffled_tar": lambda folder: web(folder, shardshuffle=10).shuffle(20).map(from_tar),
    "mixed_tar": lambda folder: web_mixture(folder, longest=True, shardshuffle=10, seed=4),
}


def build_datasets(config):
    names = (config.val_kind or config.kind).split(",")
    val = {name: KINDS[name]("val") for name in names} if len(names) > 1 else KINDS[names[0]]("val")
    return KINDS[config.kind]("train"), val, {"classes": 3}


def example(item):
    number = item["number"]
    inputs = torch.randn(LONGEST, 4, generator=torch.Generator().manual_seed(number))
    targets = inputs[:, :3].argmax(1).masked_fill(torch.arange(LONGEST) > number % LONGEST, -100)
    draws = torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])
    return {"number": number, "pair": (inputs + 0.1 * (draws.sum() + item.get("noise", 0)), targets), "draws": draws}


def build_collate(config, info):
    return lambda items: torch.utils.data.default_collate([example(item) for item in items])
