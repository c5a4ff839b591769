"""Keeps Z3 in a process of its own, so that a hang or a crash costs one verdict."""

from __future__ import annotations

import signal
import subprocess
import sys
from multiprocessing.connection import Pipe
from pathlib import Path

from pytest_gpucheck.checks.guards.obligation import Problem, Verdict
from pytest_gpucheck.checks.guards.proving.budget import TOO_SLOW, hard_limit

MOST_BYTES = 4 * 2**30
_BUSY_MACHINE = 8  # How much longer than its CPU time a prover may take on the clock.
_PROGRAM = """
import sys
_, most_bytes, *sys.path = sys.argv
from pytest_gpucheck.checks.guards.proving.worker import serve
serve(int(most_bytes))
"""


class ProverProcess:
    """Starts with the first problem, and again after one that ended it."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self.child: subprocess.Popen[bytes] | None = None

    def decide(self, problem: Problem, seconds: float, patience: float) -> tuple[Verdict, bool]:
        """The verdict within `seconds` of CPU time and `patience` on the clock, and if it would recur."""
        child = self.child or self._start()
        try:
            self._pipe.send((seconds, problem.to_json()))
            if self._pipe.poll(min(patience, _BUSY_MACHINE * hard_limit(seconds))):
                verdict, healthy = self._pipe.recv()
                if not healthy:
                    self.close()
                return verdict, healthy
            status = None
        except (EOFError, OSError):
            status = child.wait()
        self.close()
        if status in (None, -signal.SIGPROF):
            return Verdict("undecided", reason=TOO_SLOW), status is not None
        return Verdict("undecided", reason=f"undecided: the solver ended with status {status}"), False

    def close(self) -> None:
        if child := self.child:
            self.child = None
            with child, self._pipe:
                child.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # -S: start-up hooks, such as coverage's, have no business here. The path is given instead.
        path = [*filter(None, sys.path), str(Path(__file__).parents[4])]
        self._pipe, theirs = Pipe()
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-S", "-c", _PROGRAM, str(self._most_bytes), *path],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        return self.child
