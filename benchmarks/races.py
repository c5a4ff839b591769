"""The CPU time that race checking adds per operator, beside `torch.cuda._sanitizer`.

python benchmarks/races.py [--rounds N] [--real-gpu]
It needs a CUDA build of torch, and runs under nullcuda unless it is given a real GPU.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from turns import NULLCUDA, Side

TESTS = Path(__file__).with_name("workloads") / "race_overhead.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--real-gpu", action="store_true")
    options = parser.parse_args()
    launcher, env = () if options.real_gpu else NULLCUDA, {"ROUNDS": options.rounds}
    checking = ("--gpucheck", "--gpucheck-checks=races", "--gpucheck-device=cuda", "--gpucheck-strict")
    sides = [
        Side(TESTS, launcher=launcher, env=env),
        Side(TESTS, *checking, launcher=launcher, env=env),
        Side(TESTS, launcher=launcher, env={**env, "SANITIZER": 1}),
    ]
    print("| Workload | Streams | Operators | Plain, µs | gpucheck adds | The sanitizer adds | Ratio |")
    print("| --- " * 7 + "|")
    for workload in ("tiny operators", "transformer step"):
        for streams in ("one", "two in turn", "two at once"):
            first, *rounds = [[side.run_one_test() for side in sides] for _ in range(options.rounds + 1)]
            operators = first[0].properties["operators"]
            times = [[turn.seconds / operators * 1e6 for turn in turns] for turns in rounds]
            plain = statistics.median(row[0] for row in times)
            ours, peer = (statistics.median(row[side] - row[0] for row in times) for side in (1, 2))
            cells = (
                workload,
                streams,
                operators,
                f"{plain:.1f}",
                f"{ours:.1f}",
                f"{peer:.0f}",
                f"1/{peer / ours:.0f}",
            )
            print("".join(f"| {cell} " for cell in cells) + "|", flush=True)
    for side in sides:
        side.finish()


if __name__ == "__main__":
    main()
