"""A transformer training step on the simulator with the default checks, beside the CPU without the plugin.

python benchmarks/simulator_step.py [--rounds N]
Each side is a pytest process with one thread. They take turns, one test at a time, and each test's CPU
time includes its setup and teardown, so that deferred checking counts.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from turns import Side

TESTS = Path(__file__).with_name("workloads") / "transformer_step.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    checking = ("--gpucheck", "--gpucheck-device=sim", "--gpucheck-strict")
    sides = [
        Side(TESTS, "-pno:pytest_gpucheck.plugin", env={"DEVICE": "cpu", "ROUNDS": rounds}),
        Side(TESTS, *checking, env={"DEVICE": "cuda", "ROUNDS": rounds}),
    ]
    for size in ("width 128", "width 512"):
        pairs = [[side.run_one_test() for side in sides] for _ in range(rounds + 1)][1:]
        low, middle, high = statistics.quantiles(ours.seconds / peer.seconds for peer, ours in pairs)
        peer_ms, our_ms = (
            statistics.median(turn.seconds / turn.properties["steps"] for turn in turns) * 1e3
            for turns in zip(*pairs, strict=True)
        )
        print(
            f"{size}: {peer_ms:.1f} ms on the CPU, {our_ms:.1f} ms simulated and checked, "
            f"{middle:.2f}x (quartiles {low:.2f} to {high:.2f})"
        )
    for side in sides:
        side.finish()


if __name__ == "__main__":
    main()
