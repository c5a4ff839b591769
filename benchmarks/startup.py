"""What the plugin costs when it is off, and what its first run costs, as ratios of CPU time.

python benchmarks/startup.py [--first-run]
"""

from __future__ import annotations

import argparse
import compileall
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest_gpucheck

EXAMPLE = Path(__file__).parents[1] / "examples" / "prefetch"
MOST_WHEN_OFF, MOST_AT_FIRST = 1.10, 12
PLUGIN = "-ppytest_gpucheck.plugin"


def cpu_seconds(folder: str | Path, *arguments: str, **variables: str) -> float:
    """Of one pytest run with no other plugin, and of the compilers that it starts."""
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1", **variables}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", *arguments]
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cost_when_off() -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_nothing.py").write_text("def test_nothing(): pass\n")
        ratio = statistics.median(cpu_seconds(folder, PLUGIN) / cpu_seconds(folder) for _ in range(31))
    print(f"installed but off: {ratio:.3f} times a run without the plugin (at most {MOST_WHEN_OFF})")
    return ratio


def first_and_later() -> float:
    with tempfile.TemporaryDirectory() as cache:
        first, *others = (
            cpu_seconds(EXAMPLE, PLUGIN, "--gpucheck", "test_fixed.py", GPUCHECK_CACHE=cache)
            for _ in range(6)
        )
    later = statistics.median(others)
    print(f"first run: {first:.1f} s; a later one: {later:.2f} s")
    return first / later


def cost_at_first() -> float:
    ratio = statistics.median(first_and_later() for _ in range(3))
    print(f"the first run takes {ratio:.1f} times a later one (at most {MOST_AT_FIRST})")
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-run", action="store_true", help="Also build everything from an empty cache.")
    arguments = parser.parse_args()
    # As after an install. Without bytecode, every run would pay for compiling our modules.
    compileall.compile_dir(Path(pytest_gpucheck.__file__).parent, quiet=1)
    too_slow = cost_when_off() > MOST_WHEN_OFF
    return int((arguments.first_run and cost_at_first() > MOST_AT_FIRST) or too_slow)


if __name__ == "__main__":
    sys.exit(main())
