"""What a save and a resume cost in the real train.py, beside a plain torch.save and torch.load of the same state.

python tests/benchmark/saves.py [--gib 2] [--device cuda] [--folder ON_THE_DISK_TO_TRY]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness import TESTS, Fork

WIDTH, SAVE_EVERY, SAVES = 1024, 12, 4
DEEP_MODEL = f"""
torch.set_flush_denormal(True)  # so deep a stack has tiny gradients, which would slow a CPU many times

def build_model(config, info):
    model = Regressor(config)
    model.backbone.extend(nn.Linear({WIDTH}, {WIDTH}) for _ in range(int(os.environ["LAYERS"])))
    return model

def build_optimizer(model, config, lr, weight_decay):
    return torch.optim.AdamW(model.parameters(), lr, fused=True)
"""
PLAIN_START = """
import copy, time, torch, model
net = model.build_model(model.ModelConfig(width={width}), {{}}).to("{device}")
ema, optimizer = copy.deepcopy(net), model.build_optimizer(net, None, 0.1, 0)
began = time.perf_counter()
saved = torch.load("{path}", map_location="cpu", weights_only=True)
for name, part in (("model", net), ("ema", ema), ("optimizer", optimizer)):
    part.load_state_dict(saved[name])
print(time.perf_counter() - began)
"""
# All of train.py's start-up that has to do with the checkpoint: finding, verifying, loading and tidying up.
TIMED_START = """
import time, train
from plumbing import checkpoints, run
seconds = []
def timed(fn):
    def call(*args):
        began = time.perf_counter()
        result = fn(*args)
        seconds.append(time.perf_counter() - began)
        return result
    return call
run.load_starting_point = timed(run.load_starting_point)
for name in ("__init__", "restore", "prepare_folder"):
    setattr(checkpoints.Checkpointer, name, timed(getattr(checkpoints.Checkpointer, name)))
train.launch(train.main)
print(sum(seconds))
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


def step_seconds(fork):
    """Of the steps that ended while a write was under way, and of the others."""
    during, apart = [], []
    written_at = 0
    for record in fork.records()[2:]:
        (during if record["time"] - record["perf/seconds"] < written_at else apart).append(record["perf/seconds"])
        if "perf/save_seconds" in record:
            written_at = (fork.run_dir / f"checkpoints/step_{record['step']:08d}.pt").stat().st_ctime
    return statistics.mean(during), statistics.mean(apart)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=2, help="of the weights, their EMA and AdamW's two moments")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder")
    args = parser.parse_args()
    env = {"LAYERS": str(round(args.gib * 2**30 / (16 * WIDTH**2))), "PYTHONPATH": ""}
    flags = f"--out-dir run --device {args.device} --width {WIDTH} --batch-size 64 --lr 1e-5 --log-every 1 --keep 9"
    flags += f" --steps {SAVE_EVERY * SAVES} --save-every {SAVE_EVERY} --eval-every 0"
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        fork = Fork(Path(folder), TESTS / "zoo", flags)
        with (fork.folder / "model.py").open("a") as file:
            file.write(DEEP_MODEL)
        fork.train(**env)
        last = fork.run_dir / f"checkpoints/step_{SAVE_EVERY * SAVES:08d}.pt"
        first, *later = (r["perf/save_seconds"] for r in fork.records() if "perf/save_seconds" in r)
        stall, plain = statistics.median(later), plain_save(last, args.device)
        print(f"{last.stat().st_size / 2**30:.1f} GiB: torch.save and a sync take {plain:.2f} s")
        print(f"a save stalls the loop {first:.2f} s the first time, then {stall:.2f} s: {stall / plain:.0%}")
        during, apart = step_seconds(fork)
        print(f"a step takes {during:.3f} s during a write and {apart:.3f} s otherwise: {during / apart:.2f}x")

        def start(source, *flags):
            return float(fork.spawn(sys.executable, "-c", source, *flags, **env).finish().split()[-1])

        by_hand = PLAIN_START.format(width=WIDTH, device=args.device, path=last)
        pairs = [(start(TIMED_START, *flags.split()), start(by_hand)) for _ in range(3)]
        ours, plain = (statistics.median(seconds) for seconds in zip(*pairs, strict=True))
        print(f"starting from it takes {ours:.2f} s, and a plain load {plain:.2f} s: {ours / plain:.2f}x")


if __name__ == "__main__":
    main()
