"""The CPU time that the numerics check adds to a training step, beside `torch.autograd.detect_anomaly`.

python benchmarks/numerics.py [--rounds N] [--device cpu|sim|nullcuda|cuda]
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from turns import NULLCUDA, Side

TESTS = f"{Path(__file__).with_name('workloads') / 'training_steps.py'}::test_ten_steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", choices=("cpu", "sim", "nullcuda", "cuda"), default="cpu")
    options = parser.parse_args()
    launcher = NULLCUDA if options.device == "nullcuda" else ()
    env = {"ROUNDS": options.rounds, "DEVICE": "cpu" if options.device == "cpu" else "cuda"}
    # Only the plugin can bring the simulator; the launch scan does nothing in a Python test.
    device = ("--gpucheck", "--gpucheck-device=sim") if options.device == "sim" else ()
    plain = (*device, "--gpucheck-checks=launches")
    checking = (*device, "--gpucheck", "--gpucheck-checks=numerics", "--gpucheck-strict")
    sides = [
        Side(TESTS, *plain, launcher=launcher, env=env),
        Side(TESTS, *checking, launcher=launcher, env=env),
        Side(TESTS, *plain, launcher=launcher, env={**env, "ANOMALY": 1}),
    ]
    print("| Model | Plain step, ms | numerics adds | detect_anomaly adds | Ratio |")
    print("| --- " * 5 + "|")
    for model in ("MLP", "Transformer"):
        _, *rounds = [
            [side.run_one_test().seconds * 100 for side in sides] for _ in range(options.rounds + 1)
        ]
        step = statistics.median(row[0] for row in rounds)
        ours, peer = (statistics.median(row[side] - row[0] for row in rounds) for side in (1, 2))
        print(f"| {model} | {step:.2f} | {ours:.2f} | {peer:.2f} | {ours / peer:.2f} |", flush=True)
    for side in sides:
        side.finish()


if __name__ == "__main__":
    main()
