"""The CPU time that the context check adds to a test that takes one training step and leaks nothing.

python benchmarks/context.py [--rounds N] [--device sim|nullcuda|cuda]
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from turns import NULLCUDA, Side

TESTS = f"{Path(__file__).with_name('workloads') / 'training_steps.py'}::test_one_step"
# Or whether glibc gives large temporaries back to the system differs by process, and costs more than we do.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": 1 << 30, "MALLOC_MMAP_THRESHOLD_": 1 << 25}


def both(sides: list[Side], turn: int) -> list[float]:
    """They take turns at going first."""
    step = -1 if turn % 2 else 1
    return [side.run_one_test().seconds for side in sides[::step]][::step]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--device", choices=("sim", "nullcuda", "cuda"), default="sim")
    options = parser.parse_args()
    launcher = NULLCUDA if options.device == "nullcuda" else ()
    env = {"ROUNDS": options.rounds, "DEVICE": "cuda", **STEADY_HEAP}
    # Only the plugin can bring the simulator; the launch scan does nothing in a Python test.
    device = ("--gpucheck", f"--gpucheck-device={'sim' if options.device == 'sim' else 'cuda'}")
    checking = (
        *device,
        "--gpucheck-checks=context",
        "--gpucheck-strict",
        "-ogpucheck_severity=memory-leak=error",
    )
    sides = [
        Side(TESTS, *device, "--gpucheck-checks=launches", launcher=launcher, env=env),
        Side(TESTS, *checking, launcher=launcher, env=env),
    ]
    print("| Model | Owned by | Test without context, ms | context adds |")
    print("| --- " * 4 + "|")
    for model in ("MLP", "Transformer"):
        for owner in ("the test", "a function fixture", "a module fixture"):
            _, *rounds = [both(sides, turn) for turn in range(options.rounds + 1)]
            plain = statistics.median(without for without, _ in rounds)
            added = statistics.median(checked / without - 1 for without, checked in rounds)
            print(f"| {model} | {owner} | {plain * 1000:.1f} | {added:.1%} |", flush=True)
    for side in sides:
        side.finish()


if __name__ == "__main__":
    main()
