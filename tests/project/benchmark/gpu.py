"""Runs all that only a GPU can show, and prints a table with the targets. It exits with 1 if one is missed.

python tests/benchmark/gpu.py [--items tests graphs shipped gpt save lstm]
python tests/benchmark/gpu.py --smoke    # on a CPU at tiny sizes, to see that it runs; no figure is judged

It needs one GPU with 40 GiB, 32 GiB of host memory, and 50 GiB in the temporary folder. Two ranks may share the GPU.
"""

import argparse
import re
import subprocess
import sys

from scratch import HERE, ROOT, environment

GRAPHS = "test_graphs_train_as_eager_passes_do and fp16-2"


def output_of(*command):
    job = subprocess.run([sys.executable, *command], cwd=ROOT, env=environment(), capture_output=True, text=True)
    print(job.stdout, job.stderr if job.returncode else "", sep="", flush=True)
    job.check_returncode()
    return job.stdout


def passing(device, chosen):
    files = ["tests/test_gpu.py", "tests/test_graphs.py"]
    other = "[cpu" if device == "cuda" else "[cuda"
    output = output_of("-m", "pytest", "-q", "-m", "", "-k", f"not {other} and {chosen}", *files)
    return re.search(r"\d+ passed", output)[0], True  # if all were skipped, this raises


def over_bare(device, task, contender):
    options = f"--device {device} --tasks {task} --processes 1 --launches 1 --ours {contender} --peers"
    options += " --rounds 20" if device == "cuda" else " --rounds 2 --tiny"
    output = output_of(HERE / "step_time.py", *options.split())
    return float(re.search(rf"^{task} +1 +{contender} +\S+ +(\S+)", output, re.MULTILINE)[1])


def tests(device):
    return passing(device, f"not ({GRAPHS})" if device == "cuda" else "test_replays_train_as_eager_passes_do")


def graphs(device):
    return passing(device, GRAPHS)


def shipped(device):
    speed = 1 / over_bare(device, "ready", "graphs")
    return f"{speed:.2f}x", speed >= 4


def gpt(device):
    speed = 1 / over_bare(device, "gpt", "template")
    return f"{speed:.3f}x", speed >= 1


def save(device):
    output = output_of(
        HERE / "saves.py", "--device", device, "--gib", "8" if device == "cuda" else "0.02", "--starts=0"
    )
    percent = float(re.search(r"a save stalls .* (\S+)%", output)[1])
    return f"{percent}%", percent <= 5


def lstm(device):
    ratio = over_bare(device, "lstm", "template")
    return f"{ratio:.2f}x", ratio <= 1.1


ITEMS = {
    "tests": (tests, "The GPU tests", "all pass"),
    "graphs": (graphs, "--cuda-graphs with accumulation, fp16 and two ranks", "as eager"),
    "shipped": (shipped, "The shipped model with graphs: speed over the bare eager loop", "4x or more"),
    "gpt": (gpt, "GPT-2 124M's shape: speed over the bare compiled loop", "1x or more"),
    "save": (save, "A save's stall at 8 GiB, as a share of torch.save", "5% at most"),
    "lstm": (lstm, "An LSTM with dropout: time over the bare loop", "1.1x at most"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", nargs="+", choices=ITEMS, default=list(ITEMS))
    parser.add_argument("--smoke", action="store_true")
    args = parser.parse_args()
    device = "cpu" if args.smoke else "cuda"
    if not args.smoke:
        source = "import torch; print(torch.cuda.is_available() and torch.cuda.get_device_name(), torch.__version__)"
        if output_of("-c", source).startswith("False"):
            sys.exit("error: torch finds no CUDA GPU; --smoke runs this on a CPU")
    rows = []
    for name in args.items:
        measure, title, target = ITEMS[name]
        try:
            result, is_met = measure(device)
            verdict = "met" if is_met else "MISSED"
            rows.append((title, result, target, "ran" if args.smoke else verdict))
        except subprocess.CalledProcessError:  # its output is above, and the other items are still worth their time
            rows.append((title, "", target, "FAILED"))
    for row in [("Item", "Result", "Target", "Verdict"), *rows]:
        print("{:63} {:12} {:13} {}".format(*row))
    return any(verdict in ("MISSED", "FAILED") for *_, verdict in rows)


if __name__ == "__main__":
    sys.exit(main())
