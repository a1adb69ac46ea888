"""The peak memory of the largest process through steps, validations and saves, beside a bare loop's.

python tests/project/benchmark/memory.py [--release PATH] [--cases state frozen examples]

state: the weights, their EMA and AdamW take --gib in all. frozen: that much is frozen, and 1% as much is trained.
examples: one layer, on a thousand examples and on a billion, for which a bare loop's shuffle would take 8 GB or more.
"""

from scratch import HERE, copies_with, parser_for, run

STEPS, EVERY = 2, 1
CASES = ["state", "frozen", "examples"]


def measure(folders, case, gib):
    frozen = round(256 * gib) if case == "frozen" else 0
    trained = max(1, {"state": round(64 * gib), "frozen": frozen // 100, "examples": 1}[case])
    processes = 2 if case == "state" else 1
    command = f"train.py --out-dir run --device cpu --trained-layers {trained} --frozen-layers {frozen} --lr 1e-5"
    command += f" --steps {STEPS} --batch-size {8 * processes} --eval-every {EVERY} --save-every {EVERY}"
    variants = {
        "state": ["--background-saves=true", "--background-saves=false"],
        "frozen": ["--save-frozen=true", "--save-frozen=false"],
        "examples": [f"--examples={10**3}", f"--examples={10**9}"],
    }
    bare = "-"
    if case != "examples":
        bare = round(run(folders["bare"], f"bare.py {trained} {frozen} {STEPS} {EVERY}", processes)[1])
    for flag in variants[case]:
        peaks = [run(folder, f"{command} {flag}", processes)[1] for name, folder in folders.items() if name != "bare"]
        print(f"{case:9} {processes:<10} {flag:25} {bare:>9}", *(f"{peak:9.0f}" for peak in peaks), flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--gib", type=float, default=0.5)
    args = parser.parse_args()
    with copies_with(HERE / "deep", args.release) as folders:
        print(f"case      processes  {'flag, and peak MiB of:':25}", *(f"{name:>9}" for name in folders))
        for case in args.cases:
            measure(folders, case, args.gib)


if __name__ == "__main__":
    main()
