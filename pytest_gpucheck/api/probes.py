"""One line of the doctor's report: a claim, how it is tried, and what to do if it is false."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


class Skipped(Exception):
    """The message is the reason."""


class Broken(Exception):
    """The message says what was seen in the place of the claim."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)


@dataclass(frozen=True)
class Probe:
    claim: str
    attempt: Callable[[], object]
    advice: str = "Follow the message above. After a change of compiler, run: gpucheck build --fresh"
