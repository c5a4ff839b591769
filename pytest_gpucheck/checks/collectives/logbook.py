"""Replays a log. One log serves several jobs if they meet at the same store, one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_gpucheck.checks.collectives.calls import Made, Member, Stack, Verdict
from pytest_gpucheck.checks.collectives.job import Job
from pytest_gpucheck.checks.collectives.log import Reader
from pytest_gpucheck.checks.collectives.problems import Problem
from pytest_gpucheck.checks.collectives.replicas import Replicas
from pytest_gpucheck.device.distributed.events import Arguments, Group, Request

_TWO_JOBS = "two jobs of the same size used one store at once, so their ranks cannot be told apart"


@dataclass(eq=False)
class _Entry:
    job: Job
    replicas: Replicas
    size: int
    takes_ranks: bool = True

    @property
    def is_over(self) -> bool:
        members = self.job.members.values()
        return len(members) == self.size and all(member.has_ended for member in members)


@dataclass
class _Process:
    entry: _Entry
    member: Member
    definitions: dict[int, Made] = field(default_factory=dict)
    attempts: dict[int, list[Any]] = field(default_factory=dict)  # By thread.
    successor: _Entry | None = None  # The job in which another process took its rank, though it had not left.


def _group(data: Sequence[Any]) -> Group:
    return Group(data[0], tuple(data[1]))


def _stack(data: Sequence[Sequence[Any]]) -> Stack:
    return tuple((file, line, function) for file, line, function in data)


def _request(data: Sequence[Any]) -> Request:
    group, (*plain, sends, receives), *rest = data
    arguments = Arguments(*plain)._replace(sends=tuple(sends), receives=tuple(receives))
    return Request(_group(group), arguments, *rest)


class Logbook:
    def __init__(self, path: Path) -> None:
        self._reader = Reader(path)
        self._entries: list[_Entry] = []
        self._processes: dict[int, _Process] = {}

    def catch_up(self) -> None:
        for kind, pid, *values in self._reader.records():
            if kind == "alone":
                self._note_deaths()
            elif kind == "join":
                self._join(pid, *values)
            else:
                self._apply(self._processes[pid], kind, values)
        for entry in self._entries:
            entry.job.look_for_deadlocks()

    def verdict(self, pid: int, numbers: Sequence[int]) -> Verdict | None:
        """Why one of these calls of a rank can never complete, if that is certain."""
        self.catch_up()
        return next(filter(None, map(self._processes[pid].member.verdicts.get, numbers)), None)

    def conclude(self) -> bool:
        """At the end of a test. Returns whether the ranks are all gone, and the log with them."""
        with self._reader.removing_if_unused() as is_unused:
            self.catch_up()
        if is_unused:
            self._note_deaths()
        for entry in self._entries:
            entry.job.conclude()
            entry.replicas.conclude()
        return is_unused

    def take_problems(self) -> Iterator[Problem]:
        for entry in self._entries:
            problems, entry.job.problems = entry.job.problems, []
            yield from problems

    def take_matched(self) -> int:
        """How many calls have been matched since the last time."""
        matched = sum(entry.job.matched for entry in self._entries)
        for entry in self._entries:
            entry.job.matched = 0
        return matched

    def forget_finished(self) -> None:
        self._entries = [entry for entry in self._entries if not entry.is_over]

    def _apply(self, process: _Process, kind: str, values: list[Any]) -> None:
        job, rank = process.entry.job, process.member.rank
        if kind == "call":
            if process.successor:
                job.give_up(_TWO_JOBS)
                process.successor.job.give_up(_TWO_JOBS)
            job.call(process.definitions[values[0]], values[1], values[2])
        elif kind == "wait":
            job.wait(rank, *values)
        elif kind == "define":
            process.definitions[values[0]] = Made(rank, _request(values[1]), _stack(values[2]))
        elif kind == "attempt":
            process.attempts[values[0]] = [(process.definitions[one], *rest) for one, *rest in values[1]]
        elif kind == "stall":
            job.stall(rank, tuple(map(tuple, values[0])), values[1])
        elif kind == "leave":
            job.leave(rank, values[0] and _group(values[0]), values[1], _stack(values[2]))
        elif kind == "model":
            process.entry.replicas.add(rank, values[0], _group(values[1]), _stack(values[2]))
        elif kind == "names":
            process.entry.replicas.name(rank, *values)
        else:
            process.entry.replicas.step(rank, values[0], values[1], values[2], _stack(values[3]))

    def _join(self, pid: int, rank: int, size: int) -> None:
        """A rank that makes its group anew can be several jobs ahead of the others."""
        entry = next((one for one in self._entries if one.takes_ranks and rank not in one.job.members), None)
        if not entry:
            job = Job()
            self._entries.append(entry := _Entry(job, Replicas(job), size))
        for process in self._processes.values():
            if process.member.rank == rank and not process.member.has_ended:
                process.successor = entry
        self._processes[pid] = _Process(entry, entry.job.join(rank))

    def _note_deaths(self) -> None:
        """Nobody has the log open, so whoever has not left was killed."""
        for process in self._processes.values():
            for calls in process.attempts.values():  # NCCL never returned from these.
                for call in calls:
                    process.entry.job.call(*call)
            if process.member.is_excused or not process.member.has_ended:
                process.entry.takes_ranks = False
        self._processes.clear()
