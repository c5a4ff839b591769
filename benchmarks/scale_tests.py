"""Memory and CPU time per test as a suite grows, beside pytest alone on the same simulated GPU.

Each test uses two streams. Memory is the growth of the resident set from the first test after the warm-up
to the end of the session; pytest's own grows too, since it keeps every report.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WARM_UP = 300
CONFTEST = f"""
import gc, json, os, time
import pytest

started, samples = 0, []

def sample():
    now = time.process_time()
    gc.collect()
    with open("/proc/self/statm") as status:
        samples.append((int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), now))

def pytest_runtest_logstart():
    global started
    if started == {WARM_UP}:
        sample()
    started += 1

def pytest_unconfigure():
    sample()
    with open("samples.json", "w") as file:
        json.dump(samples, file)
"""
SIMULATOR_ALONE = """
from pytest_gpucheck.device import simulator

simulator.install(2)
"""
TESTS = """
import pytest
import torch

@pytest.mark.parametrize("number", range({tests}))
def test_step(number):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        batch = torch.ones(64, device="cuda") * number
    if {waits}:
        torch.cuda.current_stream().wait_stream(side)
    assert batch.sum() == 64 * number
"""
# The first is the peer.
SETUPS = {
    "pytest alone": (True, []),
    "default checks": (True, ["--gpucheck"]),
    "a known race in every test": (False, ["--gpucheck-update-baseline"]),
}


def measure(tests: int, waits: bool, options: list[str]) -> tuple[float, float]:
    """Bytes and CPU seconds per test."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "conftest.py").write_text(CONFTEST if options else CONFTEST + SIMULATOR_ALONE)
        Path(scratch, "test_suite.py").write_text(TESTS.format(tests=tests + WARM_UP, waits=waits))
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "-ppytest_gpucheck.plugin",
                "-pno:cacheprovider",
                *options,
            ],
            cwd=scratch,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
        )
        totals = f"{tests + WARM_UP} tests checked, 0 not checked, 0 errors"
        totals += ";" if waits else f", {tests + WARM_UP} silenced"
        if done.returncode or (options and totals not in done.stdout):
            sys.exit(f"{done.stdout[-3000:]}{done.stderr[-3000:]}\nThe run did not give '{totals}'.")
        first, last = json.loads(Path(scratch, "samples.json").read_text())
    return (last[0] - first[0]) / tests, (last[1] - first[1]) / tests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1_000, 10_000], help="Numbers of tests.")
    print(f"{'tests':>7}  {'':<27} {'kB a test':>9} {'ratio':>6} {'ms a test':>9} {'ratio':>6}")
    for tests in parser.parse_args().sizes:
        peer = None
        for name, (waits, options) in SETUPS.items():
            memory, time = measure(tests, waits, options)
            peer = peer or (memory, time)
            print(
                f"{tests:>7}  {name:<27} {memory / 1e3:>9.2f} {memory / peer[0]:>6.2f}"
                f" {time * 1e3:>9.2f} {time / peer[1]:>6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
