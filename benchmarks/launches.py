"""Times the launch scan beside PyTorch's regular expression: python benchmarks/launches.py FOLDER...

Each side walks the folder, reads its files and reports, from nothing, in every round. The rounds alternate,
and the figures are CPU time. The target is 50 times the regular expression, on DeepSpeed's sources.
"""

import argparse
import contextlib
import gc
import importlib.util
import io
import os
import runpy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pytest_gpucheck.commands.scan.batch import Batch
from pytest_gpucheck.reporting.text import render


def load_peer() -> dict[str, Any]:
    """By its path, since importing it would import torch."""
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin, "torch is not installed"
    return runpy.run_path(str(Path(torch.origin).parent / "testing/_internal/check_kernel_launches.py"))


def run_peer(check_file: Callable[[str], int], folder: Path) -> str:
    flagged = failures = 0
    with contextlib.redirect_stderr(io.StringIO()):
        for parent, _, names in os.walk(folder):
            for name in names:
                try:
                    flagged += check_file(f"{parent}/{name}")
                except (UnicodeDecodeError, IndexError):
                    failures += 1
    return f"{flagged} flagged, raised on {failures} files"


def run_ours(folder: Path) -> str:
    results, _ = Batch([folder]).scan()
    for finding in results.findings:
        render(finding)
    rules = Counter(finding.rule for finding in results.findings)
    return f"{dict(results.counts['launches'])}, {dict(rules)}, {len(results.unchecked)} not checked"


def cpu_time(work: Callable[[], str]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    check_file = load_peer()["check_file"]
    for folder in map(Path.resolve, arguments.folders):
        peer, ours = partial(run_peer, check_file, folder), partial(run_ours, folder)
        print(f"{folder.name}\n  regular expression: {peer()}\n  gpucheck: {ours()}")
        rounds = [(cpu_time(peer), cpu_time(ours)) for _ in range(arguments.rounds)]
        theirs, own = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"  {theirs:.3f} s and {own:.3f} s: {own / theirs:.1f} times (medians of {len(rounds)} rounds)")


if __name__ == "__main__":
    main()
