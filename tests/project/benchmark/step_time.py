"""Times a step of both scripts, Accelerate and Lightning against a bare loop that does the same arithmetic.

    pip install accelerate lightning
    python tests/benchmark/step_time.py [--device cuda]

All contenders are alive at once and take short turns. Each turn is compared with the bare loop's of that round.
The tasks are a toy MLP, the shipped model and data, and the shipped model on batches that are ready on the device.
In the last, train.py also runs with --cuda-graphs. For a GPU there are GPT-2 124M's shape and an LSTM too.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Listener

from scratch import HERE, ROOT, environment, template_with, torchrun

TASKS = {  # the folders of model.py and data.py, the steps in a turn, and our contenders
    "mlp": (HERE / "mlp", HERE / "mlp", 30, ["template", "minimal"]),
    "default": (ROOT, ROOT, 5, ["template"]),
    "ready": (ROOT, ROOT, 30, ["template", "graphs"]),
    "gpt": (HERE / "gpt", HERE / "gpt", 10, ["template"]),
    "lstm": (HERE / "lstm", HERE / "gpt", 30, ["template"]),
}
WARM_UP_ROUNDS = 2


def start(stack, folder, name, processes, task, args):
    listener = stack.enter_context(Listener(str(folder / f"{name}.socket"), backlog=processes))
    listener._listener._socket.settimeout(120)
    env = environment(REFEREE=listener.address, TINY="1" if args.tiny else "")
    output = stack.enter_context((folder / f"{name}.log").open("w"))
    command = [*torchrun(processes), "contenders.py", name, args.device, task]
    job = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    stack.enter_context(job)
    stack.callback(job.terminate)
    return listener


def connect(stack, folder, name, processes, listener):
    try:
        ranks = [stack.enter_context(listener.accept()) for _ in range(processes)]
        for rank in ranks:
            rank.recv()
    except (EOFError, TimeoutError):
        sys.exit(f"{name} did not start:\n{(folder / f'{name}.log').read_text()}")
    stack.callback(lambda: [rank.send(0) for rank in ranks])
    return ranks


def take_turn(ranks, steps):
    time.sleep(0.01)
    for rank in ranks:
        rank.send(steps)
    return max(rank.recv() for rank in ranks) / steps


def repeat_warnings(log):
    """A run that trained without its graphs must not pass for one with them."""
    for line in log.read_text().splitlines():
        if line.startswith(("warning:", "--cuda-graphs")):
            print(line)


def race(task, processes, names, args):
    """Returns the seconds for a step, by contender and round."""
    model_folder, data_folder, steps, _ = TASKS[task]
    times = {name: [] for name in names}
    with template_with(model_folder, data_folder) as folder, ExitStack() as stack:
        listeners = {name: start(stack, folder, name, processes, task, args) for name in names}
        jobs = {name: connect(stack, folder, name, processes, listeners[name]) for name in names}
        for turn in range(WARM_UP_ROUNDS + args.rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                times[name].append(take_turn(jobs[name], 1 if args.tiny else steps))
        if "graphs" in names:
            repeat_warnings(folder / "graphs.log")
    return {name: seconds[WARM_UP_ROUNDS:] for name, seconds in times.items()}


def summarise(races, name):
    ratios = [[own / bare for own, bare in zip(times[name], times["bare"], strict=True)] for times in races]
    low, median, high = statistics.quantiles(itertools.chain(*ratios))
    step = 1000 * statistics.median(seconds for times in races for seconds in times[name])
    launches = " ".join(f"{statistics.median(launch):.3f}" for launch in ratios)
    return f"{step:8.2f}  {median:.3f} ({low:.2f}-{high:.2f})  {launches}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="mlp and default; on a GPU, ready too")
    parser.add_argument("--processes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--ours", nargs="+", choices=["template", "minimal", "graphs"], help="in place of the task's")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--peers", nargs="*", default=["accelerate", "lightning"])
    parser.add_argument("--rounds", type=int, default=70, help="turns for each contender in a launch")
    parser.add_argument("--launches", type=int, default=3, help="a process keeps its luck, so start each afresh")
    args = parser.parse_args()
    usual_tasks = ["mlp", "default", "ready"] if args.device == "cuda" else ["mlp", "default"]
    print("task     processes  contender   ms/step  over bare: median (quartiles), and each launch's median")
    for task in args.tasks or usual_tasks:
        *_, ours = TASKS[task]
        names = ["bare", *(args.ours or ours), *args.peers]
        for processes in args.processes:
            races = [race(task, processes, names, args) for _ in range(args.launches)]
            for name in names:
                print(f"{task:8} {processes:<10} {name:10} {summarise(races, name)}", flush=True)


if __name__ == "__main__":
    main()
