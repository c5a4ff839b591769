"""How often the tap's events differ from what the simulator's kernels really read and write, over OpInfo.

python benchmarks/tap_opinfo.py [--seed N] [--count N] [ENTRY ...]
Needs expecttest and hypothesis. It tries one small sample of each entry, by every route that it supports.
"""

from __future__ import annotations

import argparse
import random
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from tap_truth import compare


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples, and the further entries")
    parser.add_argument("--count", type=int, default=0, help="of further entries; with no names either, all")
    parser.add_argument("entries", nargs="*")
    options = parser.parse_args()

    def choose(entries: list[Any]) -> list[Any]:
        named = [entry for entry in entries if entry.name in options.entries]
        return named + random.Random(options.seed).sample(entries, options.count) or entries

    comparison = compare(choose, options.seed)
    for step, difference in sorted(comparison.differences, key=str):
        print(f"{step}: {difference}")
    print(", ".join(f"{name}: {count}" for name, count in comparison.counts.items()))
    steps = len({step for step, _ in comparison.differences})
    print(f"{steps} of {comparison.counts['steps']} steps differ")
    return bool(steps)


if __name__ == "__main__":
    sys.exit(main())
