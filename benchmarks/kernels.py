"""The CPU time of Triton kernels on the PTX engine, with all default checks on, beside Triton's interpreter.

python benchmarks/kernels.py [--rounds N] [--memory]

With --memory, it shows instead by how much a launch raises the peak of memory, for each byte that it touches.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from turns import Side

TESTS = Path(__file__).with_name("workloads") / "triton_kernels.py"
CHECKING = ("--gpucheck", "--gpucheck-device=sim", "--gpucheck-strict")
KERNELS = ("Elementwise", "Row reduction", "Loop", "Half product")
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
    print("| Elements | Stride | Shadow bytes for each byte touched |")
    print("| --- " * 3 + "|")
    for dtype, stride in (("float32", 1), ("int8", 1), ("float32", 2), ("float16", 2)):
        env = {"ROUNDS": 0, "DEVICE": "cuda", "LAUNCHES": 1, "DTYPE": dtype, "STRIDE": stride}
        side = Side(f"{TESTS}::test_shadow", *CHECKING, env=env)
        print(f"| {dtype} | {stride} | {side.run_one_test().properties['ratio']:.2f} |", flush=True)
        side.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    memory() if options.memory else speed(options.rounds)


if __name__ == "__main__":
    main()
