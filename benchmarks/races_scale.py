"""How race checking grows with the operators in a test, with its streams, and with a race's occurrences.

python benchmarks/races_scale.py [--rounds N]
It runs on the simulator, beside the same simulator with no check.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from turns import Side

TESTS = Path(__file__).with_name("workloads") / "race_scale.py"
SIMULATED = ("--gpucheck", "--gpucheck-device=sim")


def pair(test: str, rounds: int = 1) -> tuple[Side, Side]:
    plain, checked = (
        Side(
            f"{TESTS}::{test}",
            *SIMULATED,
            f"--gpucheck-checks={checks}",
            "--gpucheck-strict",
            env={"ROUNDS": rounds},
        )
        for checks in ("launches", "races")
    )
    return plain, checked


def long_tests() -> None:
    sides = pair("test_long")
    for operators in (100_000, 1_000_000):
        plain, checked = (side.run_one_test() for side in sides)
        print(
            f"{operators:,} operators: peak memory {checked.peak_mib:.0f} MiB against {plain.peak_mib:.0f}, "
            f"time {checked.seconds / plain.seconds:.2f}x"
        )
    for side in sides:
        side.finish()


def wide_tests(rounds: int) -> None:
    sides, ratios = pair("test_wide", rounds), {count: [] for count in (2, 13, 128)}
    for _ in range(rounds):
        for of_count in ratios.values():
            plain, checked = (side.run_one_test() for side in sides)
            of_count.append(checked.seconds / plain.seconds)
    for count, of_count in ratios.items():
        print(f"{count} streams: time {statistics.median(of_count):.2f}x")
    for side in sides:
        side.finish()


def racy_tests() -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        side = Side(f"{TESTS}::test_racy", *SIMULATED, "--gpucheck-checks=races", f"--gpucheck-json={report}")
        side.run_one_test(), side.run_one_test()
        side.finish(exit_code=1)
        for finding in sorted(json.loads(report.read_text())["findings"], key=lambda found: found["count"]):
            print(
                f"{finding['count']:,} occurrences: one finding, {len(json.dumps(finding)):,} bytes of JSON"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    long_tests()
    wide_tests(rounds)
    racy_tests()


if __name__ == "__main__":
    main()
