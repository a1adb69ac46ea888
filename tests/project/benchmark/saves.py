"""What a save and a resume cost in the real train.py, beside a plain torch.save and torch.load of the same state.

python tests/benchmark/saves.py [--gib 2] [--device cuda] [--folder ON_THE_DISK_TO_TRY]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time

import torch
from scratch import HERE, environment, template_with

SAVE_EVERY, SAVES = 12, 4
SECONDS_FOR_A_GIB = 4  # between saves on a GPU, which would else reach the next one before the write has ended
SLOWED_DOWN = """
import runpy, time
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: time.sleep({pause}))
runpy.run_module("train", run_name="__main__", alter_sys=True)
"""
PLAIN_START = """
import copy, time, torch, model
net = model.build_model(model.ModelConfig({layers}), {{}}).to("{device}")
ema, optimizer = copy.deepcopy(net), model.build_optimizer(net, None, 0.1, 0)
began = time.perf_counter()
saved = torch.load("{path}", map_location="cpu", weights_only=True)
for name, part in (("model", net), ("ema", ema), ("optimizer", optimizer)):
    part.load_state_dict(saved[name])
print(time.perf_counter() - began)
"""
# Up to the first update. What a resume takes more than a new run is the finding, verifying, loading and tidying up.
TIMED_START = """
import os, runpy, time, torch._dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook
register_optimizer_step_pre_hook(lambda *_: (print(time.perf_counter() - began, flush=True), os._exit(0)))
began = time.perf_counter()
runpy.run_module("train", run_name="__main__", alter_sys=True)
"""


def plain_save(path, device):
    state = torch.load(path, map_location=device, weights_only=True)
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        with path.with_name("plain").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        seconds.append(time.perf_counter() - began)
        path.with_name("plain").unlink()
    return statistics.median(seconds)


def compare_steps(run, records):
    """Those that ended while a write was under way, with the others."""
    during, apart = [], []
    written_at = 0
    for record in records[2:]:
        (during if record["time"] - record["perf/seconds"] < written_at else apart).append(record["perf/seconds"])
        if "perf/save_seconds" in record:
            written_at = (run / f"checkpoints/step_{record['step']:08d}.pt").stat().st_ctime
    if during:
        during, apart = statistics.mean(during), statistics.mean(apart)
        print(f"a step takes {during:.3f} s during a write and {apart:.3f} s otherwise: {during / apart:.2f}x")


def python(folder, *arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment(), text=True)


def compare_starts(folder, flags, by_hand, rounds):
    def seconds(source, more=""):
        return float(python(folder, "-c", source, *f"{flags} {more}".split()).split()[-1])

    pairs = []
    for _ in range(rounds):
        resumed = seconds(TIMED_START, f"--steps {SAVE_EVERY * SAVES + 1}")
        pairs.append((resumed - seconds(TIMED_START, "--out-dir new"), seconds(by_hand)))
        shutil.rmtree(folder / "new")
    ours, plain = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"starting from it takes {ours:.2f} s, and a plain load {plain:.2f} s: {ours / plain:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=2, help="of the weights, their EMA and AdamW's two moments")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder")
    parser.add_argument("--starts", type=int, default=3, help="how often to time a resume")
    args = parser.parse_args()
    layers = max(1, round(64 * args.gib))
    pause = 0 if args.device == "cpu" else args.gib * SECONDS_FOR_A_GIB / SAVE_EVERY
    flags = f"--out-dir run --device {args.device} --trained-layers {layers} --lr 1e-5 --log-every 1 --keep 9"
    flags += f" --batch-size 64 --steps {SAVE_EVERY * SAVES} --save-every {SAVE_EVERY} --eval-every 0"
    with template_with(HERE / "deep", parent=args.folder) as folder:
        python(folder, "-c", SLOWED_DOWN.format(pause=pause), *flags.split())
        records = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
        last = folder / f"run/checkpoints/step_{SAVE_EVERY * SAVES:08d}.pt"
        first, *later = (record["perf/save_seconds"] for record in records if "perf/save_seconds" in record)
        stall, plain = statistics.median(later), plain_save(last, args.device)
        print(f"{last.stat().st_size / 2**30:.1f} GiB: torch.save and a sync take {plain:.2f} s")
        print(f"a save stalls the loop {first:.2f} s the first time, then {stall:.2f} s: {stall / plain:.1%}")
        compare_steps(folder / "run", records)
        if args.starts:
            compare_starts(folder, flags, PLAIN_START.format(layers=layers, device=args.device, path=last), args.starts)


if __name__ == "__main__":
    main()
