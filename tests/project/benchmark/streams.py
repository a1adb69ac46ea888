"""What a batch of a stream costs, beside a plain DataLoader with as many workers, and how much memory it takes.

python tests/project/benchmark/streams.py [rounds]
"""

import io
import json
import os
import random
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow.parquet
import torch
import webdataset

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from plumbing.data import streams

KINDS = ("jsonl", "parquet", "tar")
BATCH, SHARDS, DOCUMENTS, LETTERS = 32, 16, 2048, 1024
SIZES = [(8, 2048), (80, 2048), (8, 20480), (8, 204800)]  # shards, and documents in each
datasets.config.HF_HUB_OFFLINE = True
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def write_shards(folder, shards, documents, kinds=KINDS):
    """One shard in each format, and links to it."""
    folder.mkdir()
    rng = random.Random(0)
    texts = [rng.randbytes(LETTERS // 2).hex() for _ in range(documents)]
    for kind in kinds:
        write_shard(folder / f"0.{kind}", texts)
        for number in range(1, shards):
            (folder / f"{number}.{kind}").hardlink_to(folder / f"0.{kind}")
    return folder


def write_shard(path, texts):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"txt": text}) + "\n" for text in texts))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"txt": texts}), path, row_group_size=512)
    else:
        with tarfile.open(path, "w") as archive:
            for number, text in enumerate(texts):
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = LETTERS
                archive.addfile(member, io.BytesIO(text.encode()))


def open_stream(folder, kind):
    paths = sorted(map(str, folder.glob(f"*.{kind}")))
    if kind == "tar":
        return webdataset.WebDataset(paths, shardshuffle=False).decode()
    builder = "json" if kind == "jsonl" else kind
    return datasets.load_dataset(builder, data_files=paths, split="train", streaming=True, cache_dir=folder / "cache")


def collate(items):
    """Next to no work, so that none hides what the reading costs."""
    letters = bytearray("".join(item["txt"] for item in items).encode())
    return torch.frombuffer(letters, dtype=torch.uint8).view(len(items), -1).long()


def ours(dataset, workers, batches):
    cfg = SimpleNamespace(seed=0, epochs=0, batch_size=BATCH, micro_batch_size=BATCH, workers=workers, device="cpu")
    stream = streams.Stream(cfg, dataset, "train", collate, on_progress=lambda: None)
    start = stream.state_dict()

    def read():
        stream.load_state_dict(start)
        for step in range(batches):
            stream.read_ahead(step, BATCH)
            stream.take(step + 1, BATCH)
        stream.close()

    return read


def plain(dataset, workers, batches):
    context = "fork" if workers else None
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, collate_fn=collate, num_workers=workers, multiprocessing_context=context
    )
    return lambda: sum(1 for _ in islice(loader, batches))


def clocks():
    """The wall's, and the processor's of this process and its ended workers, which other jobs disturb less."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime])


def timed(read):
    began = clocks()
    read()
    return clocks() - began


def speed(folder, kind, workers, rounds):
    """Whole epochs, in turns, with the start of the workers and the opening of each shard."""
    batches = SHARDS * DOCUMENTS // BATCH
    readers = [make(open_stream(folder, kind), workers, batches) for make in (ours, plain)]
    seconds = np.array([[timed(read) for read in readers] for _ in range(rounds + 1)])[1:]
    words = [f"{kind:8} {workers} workers"]
    for clock, name in enumerate(["wall", "processor"]):
        ours_seconds, plain_seconds = seconds[:, :, clock].T
        low, middle, high = np.quantile(ours_seconds / plain_seconds, [0.25, 0.5, 0.75])
        words.append(f"{name}: plain {1000 * np.median(plain_seconds) / batches:.2f} ms,")
        words.append(f"ours {middle:.2f}x ({low:.2f}-{high:.2f})")
    print(*words, sep="  ", flush=True)


def peak_mib(folder, kind, batches):
    return float(subprocess.check_output([sys.executable, __file__, "peak", folder, kind, str(batches)]).split()[-1])


def print_peak(folder, kind, batches):
    ours(open_stream(Path(folder), kind), 0, int(batches))()
    print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024)


def main(scratch, rounds):
    base = write_shards(scratch / "base", SHARDS, DOCUMENTS)
    for kind in KINDS:
        for workers in (0, 2):
            speed(base, kind, workers, rounds)

    for shards, documents in SIZES:
        kinds = KINDS if documents < 10**5 else KINDS[:2]  # so long a tar takes minutes
        folder = write_shards(scratch / f"{shards}x{documents}", shards, documents, kinds)
        peaks = [f"{kind} {peak_mib(folder, kind, shards * documents // BATCH):.0f} MiB" for kind in kinds]
        print(
            f"peak over an epoch of {shards} shards of {documents * LETTERS >> 20} MiB:", *peaks, sep="  ", flush=True
        )


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    torch.set_num_threads(1)  # as in a loader worker
    if sys.argv[1:2] == ["peak"]:
        print_peak(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), rounds=int(sys.argv[1]) if sys.argv[1:] else 9)
