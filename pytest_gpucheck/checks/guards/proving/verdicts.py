"""Gives each problem of a run its verdict: once for equal problems, from the cache where it can."""

from __future__ import annotations

import functools
import hashlib
import time
from pathlib import Path
from typing import Any

from pytest_gpucheck.checks.guards.obligation import Problem, Verdict
from pytest_gpucheck.checks.guards.proving.process import ProverProcess
from pytest_gpucheck.checks.guards.proving.replay import first_failure

RUN_TOO_SLOW = "undecided: the run's time for proofs ran out (gpucheck_guards_total_seconds)"
_MOST_KEPT = 5000


@functools.cache
def _prover_version() -> str:
    """A verdict is as good as the code that gave it."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "terms.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class Verdicts:
    def __init__(self, stored: Any, seconds: float, total_seconds: float) -> None:
        """`stored` is what `to_store` gave in an earlier run. Anything else is ignored."""
        usable = isinstance(stored, dict) and stored.get("version") == _prover_version()
        kept = stored.get("verdicts") if usable else None
        self._kept: dict[str, Any] = kept if isinstance(kept, dict) else {}
        self._given: dict[str, Verdict] = {}
        self._seconds = seconds
        self._seconds_left = total_seconds
        self._prover = ProverProcess()
        self.solved = self.recalled = 0

    def of(self, problem: Problem) -> Verdict:
        key = problem.digest()
        if key not in self._given:
            self._given[key] = self._recall(key, problem) or self._solve(key, problem)
        return self._given[key]

    def to_store(self) -> dict[str, Any]:
        return {"version": _prover_version(), "verdicts": dict(list(self._kept.items())[-_MOST_KEPT:])}

    def close(self) -> None:
        self._prover.close()

    def _recall(self, key: str, problem: Problem) -> Verdict | None:
        try:
            seconds, *fields = entry = self._kept.pop(key)
            verdict = Verdict(*fields)
            stands = {
                "proved": lambda: True,
                "unsound": lambda: first_failure(problem, verdict.values or []) == int(verdict.goal),  # type: ignore[arg-type]
                "undecided": lambda: seconds >= self._seconds,  # More time may decide it.
            }[verdict.outcome]()
        except (LookupError, TypeError, ValueError):
            return None
        if not stands:
            return None
        self._kept[key] = entry  # Now among the newest.
        self.recalled += 1
        return verdict

    def _solve(self, key: str, problem: Problem) -> Verdict:
        if self._seconds_left <= 0:
            return Verdict("undecided", reason=RUN_TOO_SLOW)
        started = time.monotonic()
        verdict, recurs = self._prover.decide(problem, self._seconds, self._seconds_left)
        self._seconds_left -= time.monotonic() - started
        self.solved += 1
        if recurs:
            self._kept[key] = [self._seconds, *verdict]
        elif self._seconds_left <= 0:
            return Verdict("undecided", reason=RUN_TOO_SLOW)
        return verdict
