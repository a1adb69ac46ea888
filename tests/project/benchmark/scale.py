"""What large inputs cost: a log of a million records, 100 million examples and 100,000 image files.

python tests/benchmark/scale.py
"""

import json
import os
import shutil
import subprocess
import sys
import time

from scratch import ROOT, template_with


def measure(label, folder, *arguments):
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    print(f"{label:50} {time.perf_counter() - began:6.1f} s {usage.ru_maxrss / 1024:6.0f} MiB", flush=True)


def relays(folder):
    (folder / "null.py").write_text("import contextlib\ntrack = lambda *_: contextlib.nullcontext(len)\n")
    for count, trackers in ((10**3, ["null:track"]), (10**6, ["null:track", "null:track"]), (10**5, ["tensorboard"])):
        (run := folder / f"log_{count}").mkdir()
        with (run / "metrics.jsonl").open("w") as file:
            for step in range(1, count + 1):
                print(
                    json.dumps({"step": step, "time": time.time()} | {f"m{n}": n / step for n in range(6)}), file=file
                )
        for tracker in trackers:
            measure(f"relay {count:,} records to {tracker}", folder, "log_utils.py", "relay", run, "--to", tracker)


def short_runs(folder):
    for count in (100, 10**8):
        measure(f"10 steps on {count:,} examples", folder, "train.py", "--steps=10", f"--train-size={count}")
    for name in ("model.py", "data.py"):
        shutil.copy(ROOT / name, folder)
    for count in (100, 10**5):
        for number in range(count):
            (images := folder / f"images_{count}/{number % 10}").mkdir(parents=True, exist_ok=True)
            (images / f"{number}.pgm").write_bytes(b"P5 4 4 255 " + bytes(16))
        flags = ["--steps=10", "--sample-steps=1", "--val-fraction=0", f"--data=images_{count}"]
        measure(f"10 steps on {count:,} image files", folder, "train.py", *flags)


if __name__ == "__main__":
    with template_with(ROOT / "tests/task") as scratch:
        relays(scratch)
        short_runs(scratch)
