"""Runs the same tests in several pytest processes, which take turns so that a busy machine slows all alike.

This module is also the plugin that those processes load. A test's time is the CPU time of all threads, from
before its setup until after its teardown, so that deferred work counts.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

NULLCUDA = ("bash", str(Path(__file__).parents[1] / "tests" / "nullcuda" / "run"))


class Turn(NamedTuple):
    seconds: float
    peak_mib: float
    properties: dict[str, float]  # What the test gave to `record_property`.


class Side:
    def __init__(
        self, *arguments: str | Path, launcher: Sequence[str] = (), env: Mapping[str, object] | None = None
    ) -> None:
        (turn, give_turn), (read_results, results) = os.pipe(), os.pipe()
        variables = {"PIPES": f"{turn} {results}", "OMP_NUM_THREADS": 1, "PYTHONPATH": Path(__file__).parent}
        self._process = subprocess.Popen(
            [
                *launcher,
                sys.executable,
                "-m",
                "pytest",
                "-pturns",
                "-pno:cacheprovider",
                "-c",
                os.devnull,
                *arguments,
            ],
            env=os.environ | {name: str(value) for name, value in {**variables, **(env or {})}.items()},
            pass_fds=(turn, results),
            stdout=subprocess.DEVNULL,
        )
        os.close(turn)
        os.close(results)
        self._turn, self._results = os.fdopen(give_turn, "w", buffering=1), os.fdopen(read_results)

    def run_one_test(self) -> Turn:
        self._turn.write("\n")
        return Turn(*json.loads(self._results.readline() or sys.exit("pytest ended early.")))

    def finish(self, exit_code: int = 0) -> None:
        if self._process.wait() != exit_code:
            sys.exit(f"pytest exited with {self._process.returncode}: {self._process.args}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    turn, results = map(int, os.environ["PIPES"].split())
    os.read(turn, 1)
    start = time.process_time()
    outcome = yield
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    os.write(results, json.dumps([seconds, peak, dict(item.user_properties)]).encode() + b"\n")
    return outcome
