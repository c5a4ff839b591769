"""One line of the doctor's report: a claim, how it is tried, and what to do if it is false."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pytest_gpucheck.api.check import CannotStart


class Skipped(Exception):
    """The message is the reason."""


class _Broken(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise _Broken(otherwise)


@dataclass(frozen=True)
class Probe:
    claim: str
    attempt: Callable[[], object]
    advice: str

    def run(self) -> tuple[Literal["passed", "skipped", "failed"], str]:
        """The outcome, and the text that goes with it."""
        try:
            self.attempt()
        except Skipped as reason:
            return "skipped", f"{self.claim} ({reason})"
        except Exception as error:
            known = isinstance(error, _Broken | CannotStart)
            text = (
                str(error) if known else f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            )
            return "failed", f"{self.claim}\n{text}\nWhat to do: {self.advice}"
        return "passed", self.claim
