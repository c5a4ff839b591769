"""The CPU time that one problem may take."""

from __future__ import annotations

import time

TOO_SLOW = "undecided: the graph's time ran out (gpucheck_guards_seconds)"


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(self, seconds: float) -> None:
        self._deadline = time.process_time() + seconds

    def seconds_left(self) -> float:
        """Raises OutOfTime if there are none."""
        if (left := self._deadline - time.process_time()) <= 0:
            raise OutOfTime
        return left


def hard_limit(seconds: float) -> float:
    """When a prover that has not stopped by itself is killed."""
    return 1.5 * seconds + 0.5
