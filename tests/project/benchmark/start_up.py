"""The time from the command to the first update, and the peak memory by then, on the toy, beside a bare loop's.

python tests/project/benchmark/start_up.py [--release PATH]
"""

import statistics
import time

from scratch import HERE, copies_with, in_turn, parser_for, run


def measure(folder, name):
    began = time.time()
    output, peak = run(folder, f"contenders.py {name} cpu")
    return float(output.split()[-1]) - began, peak


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with copies_with(HERE / "mlp", args.release) as folders:
        results = {name: [] for name in folders}
        for number in range(args.rounds):
            for name in in_turn(folders, number):
                results[name].append(measure(folders[name], name))
    print("contender  seconds: median (range)  peak MiB")
    for name, pairs in results.items():
        seconds, peaks = zip(*pairs, strict=True)
        spread = f"({min(seconds):.2f}-{max(seconds):.2f})"
        print(f"{name:10} {statistics.median(seconds):7.2f} {spread:16} {statistics.median(peaks):8.0f}")


if __name__ == "__main__":
    main()
