"""The ranks of a job, their open calls, and what each call waits for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpucheck.device.distributed.events import Group, Request

Stack = tuple[tuple[str, int, str], ...]  # File, line and function, innermost first.
GroupLife = tuple[Group, int]  # A name can return, so this counts the groups that had it before.


class Made(NamedTuple):
    """A call, for a report."""

    rank: int
    request: Request
    stack: Stack


class Verdict(NamedTuple):
    """Why a call can never complete."""

    reason: str
    blames_simulator: bool = False


class Step:
    """Something on a rank's streams. As such, it only joins others, and is done once they are."""

    __slots__ = ("followers", "is_done", "unfinished")

    def __init__(self, after: Iterable[Step | None]) -> None:
        self.followers: list[Step] = []
        self.is_done = False
        self.unfinished = 0  # The steps that it still waits for.
        for earlier in after:
            if earlier and not earlier.is_done:
                earlier.followers.append(self)
                self.unfinished += 1


def joined(*steps: Step | None) -> Step | None:
    """A step that is done when all of these are."""
    open_steps = [step for step in steps if step and not step.is_done]
    return Step(open_steps) if len(open_steps) > 1 else next(iter(open_steps), None)


class Call(Step):
    __slots__ = ("made", "meeting", "number")

    def __init__(self, after: Iterable[Step | None], made: Made, number: int, meeting: Meeting) -> None:
        super().__init__(after)
        self.made, self.number, self.meeting = made, number, meeting


@dataclass(eq=False, slots=True)
class Series:
    """Calls that NCCL pairs by their order: a group's collectives, or its sends from one rank to another."""

    life: GroupLife
    ranks: tuple[int, ...]
    counts: Counter[int] = field(default_factory=Counter)  # By rank.
    incomplete: dict[int, Meeting] = field(default_factory=dict)  # By position: those that lack a call.
    last_agreed: Made | None = None


@dataclass(eq=False, slots=True)
class Meeting:
    """The calls at one position of a series. They complete together, once all are there and ready."""

    series: Series
    position: int
    calls: dict[int, Call] = field(default_factory=dict)  # Emptied once all have come and are complete.
    unready: int = 0
    is_over: bool = False
    verdict: Verdict | None = None

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.series.ranks if rank not in self.calls] if self.calls else []


@dataclass(eq=False)
class Member:
    rank: int
    open: dict[Call, None] = field(default_factory=dict)  # Oldest first.
    by_number: dict[int, Call] = field(default_factory=dict)
    tails: dict[Hashable, Step | None] = field(default_factory=dict)  # What each stream must finish first.
    batches: dict[int, dict[Hashable, Step | None]] = field(default_factory=dict)  # A thread's tails before.
    last: Made | None = None
    waits: tuple[tuple[int, ...], ...] = ()  # As in `Stalled.all_waits`.
    waits_firmly: bool = True
    destroyed: Counter[Group] = field(default_factory=Counter)
    has_ended: bool = False
    left_at: Stack = ()
    is_excused: bool = False  # It has failed or been told to stop, so nothing follows from its leaving.
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # By the call's number.

    def life_of(self, group: Group) -> GroupLife:
        return group, self.destroyed[group]

    def has_left(self, life: GroupLife) -> bool:
        return self.has_ended or self.destroyed[life[0]] > life[1]
