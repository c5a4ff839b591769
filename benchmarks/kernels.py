"""The CPU time of Triton kernels on the PTX engine, with all default checks on, beside Triton's interpreter.

python benchmarks/kernels.py [--rounds N] [--memory]

With --memory, it shows instead the shadow memory of a launch, by the engine's own count, and by how much the
process's peak rises. The ratio is the shadow beyond the 4 MiB that any launch may take, per byte touched.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from turns import Side

TESTS = Path(__file__).with_name("workloads") / "triton_kernels.py"
CHECKING = ("--gpucheck", "--gpucheck-device=sim", "--gpucheck-strict")
KERNELS = ("Elementwise", "Row reduction", "Loop", "Half product")
SHADOW_TESTS = 24
LAUNCHES = 30  # In each of the engine's tests. The interpreter's have one.


def speed(rounds: int) -> None:
    tests, env = f"{TESTS}::test_launches", {"ROUNDS": rounds}
    engine = Side(tests, *CHECKING, env={**env, "DEVICE": "cuda", "LAUNCHES": LAUNCHES})
    peer = Side(tests, env={**env, "DEVICE": "cpu", "LAUNCHES": 1, "TRITON_INTERPRET": 1})
    print("| Kernel | Tile | Engine, ms | Interpreter, ms | Ratio |")
    print("| --- " * 5 + "|")
    ratios = []
    for kernel in KERNELS:
        for tile in ("small", "large"):
            _, *turns = [
                [side.run_one_test().seconds * 1000 for side in (engine, peer)] for _ in range(rounds + 1)
            ]
            ours, theirs = (statistics.median(turn[side] for turn in turns) for side in (0, 1))
            ratios.append(theirs * LAUNCHES / ours)
            print(
                f"| {kernel} | {tile} | {ours / LAUNCHES:.2f} | {theirs:.1f} | {ratios[-1]:.1f} |", flush=True
            )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}; lowest: {min(ratios):.1f}")
    engine.finish()
    peer.finish()


def memory() -> None:
    print("| Pattern | Elements | Touched, MiB | Shadow, MiB | Ratio | Rise of the peak, MiB | CPU, s |")
    print("| --- " * 7 + "|")
    side = Side(f"{TESTS}::test_shadow", *CHECKING, env={"ROUNDS": 0, "DEVICE": "cuda", "LAUNCHES": 1})
    for _ in range(SHADOW_TESTS):
        print(side.run_one_test().properties["row"], flush=True)
    side.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    memory() if options.memory else speed(options.rounds)


if __name__ == "__main__":
    main()
