"""What the matcher finds, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_gpucheck.checks.collectives.calls import Made, Stack
from pytest_gpucheck.device.distributed.events import Group

Aspect = Literal["kind", "root", "operation", "dtype", "count"]


@dataclass(frozen=True)
class Mismatch:
    aspect: Aspect
    odd: Made  # The call to blame.
    other: Made  # One that it disagrees with.
    calls: tuple[Made, ...]
    position: int  # From 0.
    last_agreed: Made | None


@dataclass(frozen=True)
class Link:
    """A rank's oldest call that is stuck."""

    call: Made
    awaited: int
    partner: Made | None  # The awaited rank's call, if that is queued behind another.


@dataclass(frozen=True)
class Circle:
    links: tuple[Link, ...]  # Each awaits the rank of the next. The first is to blame.


@dataclass(frozen=True)
class Abandoned:
    """Some members have left without a call."""

    calls: tuple[Made, ...]
    position: int
    absent: tuple[int, ...]
    # Of the first of those:
    left_at: Stack
    last_call: Made | None


@dataclass(frozen=True)
class SharedDevice:
    calls: tuple[Made, ...]


@dataclass(frozen=True)
class Drift:
    group: Group
    ranks: tuple[int, int]
    names: tuple[str, ...]  # Of the parameters that differ.
    total: int
    step: int  # From 1.
    stack: Stack
    made_at: Stack


@dataclass(frozen=True)
class Unjudged:
    reason: str


Problem = Mismatch | Circle | Abandoned | SharedDevice | Drift | Unjudged
