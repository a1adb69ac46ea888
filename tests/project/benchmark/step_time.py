"""The time of a step of train.py, over that of a bare loop that does the same arithmetic.

    python tests/project/benchmark/step_time.py [--release PATH]
    python tests/project/benchmark/step_time.py --device cuda --processes 1 [-- --cuda-graphs]

All contenders are alive at once and take short turns. Each turn is divided by the bare loop's of that round.
"""

import itertools
import select
import statistics
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from socket import AF_UNIX, socket

from scratch import HERE, ROOT, copies_with, in_turn, parser_for, start

TASKS = {  # the folder of model.py and data.py, the steps in a turn, and the launches: a process keeps its luck
    "toy": (HERE / "mlp", 10, 3),
    "shipped": (ROOT, 1, 1),
}
WARM_UP_ROUNDS = 5


def launch(stack, folder, command, processes):
    listener = stack.enter_context(socket(AF_UNIX))
    listener.bind(str(folder / "socket"))
    listener.listen()
    job = stack.enter_context(start(folder, command, processes, REFEREE=listener.getsockname()))
    stack.callback(job.terminate)
    return listener, job


def connect(stack, folder, listener, job, processes):
    """Returns a line to each rank, once all have made their first step."""
    ranks = []
    while len(ranks) < processes and job.poll() is None:
        if select.select([listener], [], [], 0.2)[0]:
            ranks.append(stack.enter_context(Connection(listener.accept()[0].detach())))
    try:
        has_stepped = [rank.recv() for rank in ranks]
    except EOFError:
        has_stepped = []
    if len(has_stepped) < processes:
        job.wait()
        sys.exit((folder / "output").read_text())
    stack.callback(lambda: [rank.send(0) for rank in ranks])
    return ranks


def take_turn(ranks, steps):
    time.sleep(0.005)
    for rank in ranks:
        rank.send(steps)
    return max(rank.recv() for rank in ranks) / steps


def race(task, steps, processes, args):
    """Returns the seconds for a step, by contender and round."""
    with copies_with(task, args.release) as folders, ExitStack() as stack:
        jobs = {}
        for name, folder in folders.items():
            jobs[name] = launch(stack, folder, f"contenders.py {name} {args.device} {' '.join(args.flags)}", processes)
        ranks = {name: connect(stack, folders[name], *jobs[name], processes) for name in folders}
        times = {name: [] for name in folders}
        for number in range(WARM_UP_ROUNDS + args.rounds):
            for name in in_turn(folders, number):
                times[name].append(take_turn(ranks[name], steps))
        for line in (folders["train.py"] / "output").read_text().splitlines():
            if "skipping cudagraphs" in line:  # the figure must not pass for one with graphs
                print(line)
    return {name: seconds[WARM_UP_ROUNDS:] for name, seconds in times.items()}


def summarise(races, name):
    ratios = [[own / bare for own, bare in zip(times[name], times["bare"], strict=True)] for times in races]
    low, median, high = statistics.quantiles(itertools.chain(*ratios))
    step = 1000 * statistics.median(seconds for times in races for seconds in times[name])
    launches = " ".join(f"{statistics.median(launch):.3f}" for launch in ratios)
    return f"{step:8.2f}  {median:.3f} ({low:.2f}-{high:.2f})  {launches}"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--processes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=80, help="turns for each contender in a launch")
    parser.add_argument("--launches", type=int, help="3 for the toy, and 1 for the shipped model")
    parser.add_argument("flags", nargs="*", help="after --, more flags for train.py")
    args = parser.parse_args()
    print("task     processes  contender   ms/step  over bare: median (quartiles), and each launch's median")
    for task in args.tasks:
        folder, steps, launches = TASKS[task]
        steps = 10 if args.device == "cuda" else steps  # so that the host can run ahead
        for processes in args.processes:
            races = [race(folder, steps, processes, args) for _ in range(args.launches or launches)]
            for name in races[0]:
                print(f"{task:8} {processes:<10} {name:10} {summarise(races, name)}", flush=True)


if __name__ == "__main__":
    main()
