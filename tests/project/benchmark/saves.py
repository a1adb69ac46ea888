"""How long a save stalls train.py, beside a plain torch.save and a sync of the same state.

python tests/project/benchmark/saves.py [--release PATH] [--device cuda --gib 8]

TMPDIR chooses the disk. Each step waits for the last save's file, as a run with minutes between its saves would.
"""

import json
import os
import statistics
import time

import torch
from scratch import HERE, copies_with, parser_for, run

SAVES = 6
PATIENT = """
import pathlib, runpy, time
from torch.optim.optimizer import register_optimizer_step_post_hook

def wait_for_the_files(optimizer, *_):
    step = int(next(iter(optimizer.state.values()))["step"])
    while step > 1 and not pathlib.Path(f"run/checkpoints/step_{step - 1:08d}.pt").exists():
        time.sleep(0.02)
    time.sleep(0.3)  # for the pruning

register_optimizer_step_post_hook(wait_for_the_files)
runpy.run_path("train.py", run_name="__main__")
"""


def stalls(folder, args):
    (folder / "patient.py").write_text(PATIENT)
    flags = f"--out-dir run --device {args.device} --trained-layers {max(1, round(64 * args.gib))} --lr 1e-5"
    run(folder, f"patient.py {flags} --batch-size 8 --steps {SAVES + 1} --save-every 1 --keep 1 --eval-every 0")
    records = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return [record["perf/save_seconds"] for record in records[:SAVES]]


def plain_saves(path, device):
    state = torch.load(path, map_location=device, weights_only=True)
    seconds = []
    for _ in range(SAVES):
        began = time.perf_counter()
        with path.with_name("plain").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        seconds.append(time.perf_counter() - began)
        path.with_name("plain").unlink()
    return seconds


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--gib", type=float, default=0.5, help="of the weights, their EMA and AdamW's two moments")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with copies_with(HERE / "deep", args.release) as folders:
        results = {"train.py": stalls(folders["train.py"], args)}
        results["bare"] = plain_saves(max(folders["train.py"].glob("run/checkpoints/step_*.pt")), args.device)
        if args.release:
            results["release"] = stalls(folders["release"], args)
    plain = statistics.median(results["bare"][1:])
    print("contender  the first save, s  later ones: median (range)  over bare")
    for name in folders:
        first, *later = results[name]
        median = statistics.median(later)
        spread = f"({min(later):.3f}-{max(later):.3f})"
        print(f"{name:10} {first:17.3f}  {median:10.3f} {spread:16} {median / plain:.2f}")


if __name__ == "__main__":
    main()
