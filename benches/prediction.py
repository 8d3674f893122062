"""Compare what `tensorcast plan` predicts with what `tensorcast bench` measures.

    prediction.py --bin target/release/tensorcast CASE_DIR...

make_cases.py writes the cases. Each command runs in a process of its own, so every plan calibrates
afresh. The two alternate for some rounds, and the medians count. The exit status is 1 unless every
prediction is within a factor of 2, and all but a sixth of them are within 30%.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path


def figure(command: list[str], field: str) -> float:
    return float(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)[field])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--bin", required=True, help="the tensorcast binary")
    parser.add_argument("--threads", type=int, help="default: the cores available")
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Case | `plan`, ms | `bench` median, ms | Error | In single rounds |\n| --- | ---: | ---: | ---: | ---: |")
    ratios = []
    for folder in args.cases:
        case = json.loads((folder / "case.json").read_text())
        flags = [str(folder / case["model"]), f"--inputs={folder / 'inputs.npz'}", "--json"]
        flags += [f"--fetch={','.join(case['fetch'])}" if case["fetch"] else f"--signature={case['signature']}"]
        flags += [f"--threads={args.threads}"] if args.threads else []
        plan, bench = [args.bin, "plan", *flags], [args.bin, "bench", *flags, f"--seconds={args.seconds}"]
        rounds = [(figure(plan, "predicted_us"), figure(bench, "p50_us")) for _ in range(args.rounds)]
        predicted, measured = (statistics.median(column) for column in zip(*rounds))
        errors = [one / other - 1 for one, other in rounds]
        ratios.append(predicted / measured)
        print(
            f"| `{folder.name}` | {predicted / 1e3:.3g} | {measured / 1e3:.3g} | {ratios[-1] - 1:+.0%} "
            f"| {min(errors):+.0%} to {max(errors):+.0%} |",
            flush=True,
        )
    close, near = sum(abs(ratio - 1) <= 0.3 for ratio in ratios), sum(0.5 <= ratio <= 2 for ratio in ratios)
    print(f"\nOf {len(ratios)} cases, {close} are within 30% and {near} within a factor of 2.")
    sys.exit(near < len(ratios) or 6 * close < 5 * len(ratios))


if __name__ == "__main__":
    main()
