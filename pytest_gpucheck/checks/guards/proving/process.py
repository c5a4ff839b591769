"""Keeps Z3 in a process of its own, so that a hang or a crash costs one verdict."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest_gpucheck
from pytest_gpucheck.checks.guards.obligation import Problem, Verdict
from pytest_gpucheck.checks.guards.proving.budget import TOO_SLOW, hard_limit

MOST_BYTES = 4 * 2**30
_BUSY_MACHINE = 8  # How much longer than its CPU time a prover may take on the clock.
# The package's `__init__` imports the whole plugin, which would take as long as most proofs.
_PROGRAM = """
import sys
_, most_bytes, folder, *sys.path = sys.argv
sys.modules["pytest_gpucheck"] = package = type(sys)("pytest_gpucheck")
package.__path__ = [folder]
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
        child = self.child = self.child or self._start()
        request = json.dumps([seconds, problem.to_json()]).encode() + b"\n"
        answer = _exchange(child, request, min(patience, _BUSY_MACHINE * hard_limit(seconds)))
        if answer:
            verdict, healthy = json.loads(answer)
            if not healthy:
                self.close()
            return Verdict(*verdict), healthy
        status = child.wait() if answer is not None else None
        self.close()
        if status in (None, -signal.SIGPROF):
            return Verdict("undecided", reason=TOO_SLOW), status is not None
        return Verdict("undecided", reason=f"undecided: the solver ended with status {status}"), False

    def close(self) -> None:
        if child := self.child:
            self.child = None
            with child:
                child.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # -S: start-up hooks, such as coverage's, have no business here. The path is given instead.
        path = [str(Path(pytest_gpucheck.__file__).parent), *filter(None, sys.path)]
        return subprocess.Popen(
            [sys.executable, "-S", "-c", _PROGRAM, str(self._most_bytes), *path],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )


def _exchange(child: subprocess.Popen[bytes], request: bytes, patience: float) -> bytes | None:
    """The child's answer: empty if it ended, None if it took too long."""
    assert child.stdin and child.stdout
    deadline, answer = time.monotonic() + patience, b""
    os.set_blocking(child.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector, contextlib.suppress(BrokenPipeError):
        selector.register(child.stdin, selectors.EVENT_WRITE)
        selector.register(child.stdout, selectors.EVENT_READ)
        while not answer.endswith(b"\n"):
            if not (ready := selector.select(deadline - time.monotonic())):
                return None
            if ready[0][0].fileobj is child.stdin:
                if not (request := request[os.write(child.stdin.fileno(), request) :]):
                    selector.unregister(child.stdin)
            elif chunk := os.read(child.stdout.fileno(), 2**16):
                answer += chunk
            else:
                return b""
        return answer
    return b""
