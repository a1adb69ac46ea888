"""The peak memory of train.py's largest process through steps, validation and saves, beside a bare loop's.

python tests/benchmark/memory.py [--cases frozen state] [--gib 1]

frozen: that many GiB of frozen weights, and 1% as many trained. state: weights, EMA and AdamW take that many in all.
"""

import argparse
import os
import shutil
import subprocess
import sys

from scratch import HERE, environment, template_with, torchrun

STEPS, EVERY = 4, 2
CASES = {  # the numbers of processes, and the flags with their targets
    "frozen": ([1, 2], {"--save-frozen=false": "1.15x", "": "none"}),
    "state": ([2], {"--background-saves=false": "1.1x", "": "none"}),
}


def peak_mib(folder, processes, command):
    launcher = torchrun(processes) if processes > 1 else [sys.executable]
    with (folder / "output").open("w") as log:
        job = subprocess.Popen([*launcher, *command.split()], cwd=folder, env=environment(), stdout=log, stderr=log)
        _, status, usage = os.wait4(job.pid, 0)  # this covers torchrun's children
    if status:
        sys.exit((folder / "output").read_text())
    shutil.rmtree(folder / "run", ignore_errors=True)
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(folder, case, gib):
    frozen = round(256 * gib) if case == "frozen" else 0
    trained = max(1, round(frozen / 100 if frozen else 64 * gib))
    counts, targets = CASES[case]
    for processes in counts:
        bare = peak_mib(folder, processes, f"bare.py {trained} {frozen} {STEPS} {EVERY}")
        command = f"train.py --out-dir run --device cpu --trained-layers {trained} --frozen-layers {frozen} --lr 1e-5"
        command += f" --steps {STEPS} --batch-size {8 * processes} --eval-every {EVERY} --save-every {EVERY}"
        for flag, target in targets.items():
            ours = peak_mib(folder, processes, f"{command} {flag}")
            figures = f"{bare:8.0f} {ours:8.0f}  {ours / bare:.2f}x  {target}"
            print(f"{case:7} {processes:<10} {flag or 'defaults':25} {figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--gib", type=float, default=1)
    args = parser.parse_args()
    print(f"case    processes  {'flags':25} bare MiB ours MiB  ratio  target")
    with template_with(HERE / "deep") as folder:
        shutil.copy(HERE / "deep/bare.py", folder)
        for case in args.cases:
            measure(folder, case, args.gib)


if __name__ == "__main__":
    main()
