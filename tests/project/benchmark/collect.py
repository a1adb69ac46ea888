"""What Collect costs for 100,000 and for a million items, in batches of 64 and of one.

python tests/benchmark/collect.py
"""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from log_utils import Collect, accum_log, reduce_log


def measure(items, batch_size):
    torch.set_num_threads(1)  # so that CPU time is also the time it takes on an idle machine
    scores, labels = torch.rand(items), torch.randint(2, (items,))
    process = psutil.Process()
    before = process.memory_info().rss
    sizes = []

    def count(scores, labels):
        sizes.append(process.memory_info().rss)  # the pieces and the wholes are both alive here
        return len(scores)

    log = {}
    began = time.process_time()
    for start in range(0, items, batch_size):
        batch = slice(start, start + batch_size)
        accum_log(log, {"count": Collect(count, scores[batch], labels[batch])})
    accumulated = time.process_time()
    assert reduce_log(log) == {"count": items}
    reduced = time.process_time()
    print(
        f"{items:9,} items in batches of {batch_size:2}: accumulate {accumulated - began:6.3f} s,"
        f" reduce {reduced - accumulated:6.3f} s, {(sizes[0] - before) / 2**20:6.1f} MiB"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:
        for batch_size in (64, 1):
            for items in (10**5, 10**6):  # each in a fresh process, whose memory is its own
                subprocess.run([sys.executable, __file__, str(items), str(batch_size)], check=True)
