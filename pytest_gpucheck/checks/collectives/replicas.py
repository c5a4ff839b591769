"""Compares the parameters of one job's DistributedDataParallel models between its ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpucheck.checks.collectives.calls import Stack
from pytest_gpucheck.checks.collectives.job import Job
from pytest_gpucheck.checks.collectives.problems import Drift
from pytest_gpucheck.device.distributed.events import Group

_MOST_OPEN_STEPS = 256  # A rank that has run out of batches takes no more steps.


@dataclass
class _Replica:
    model: Hashable  # The same on all ranks.
    group: Group
    made_at: Stack
    names: Sequence[str] = ()
    steps: int = 0
    position: Hashable = None
    steps_at_position: int = 0


class _Step(NamedTuple):
    replica: _Replica
    number: int
    digests: dict[str, int]
    owned: set[str]
    stack: Stack


@dataclass
class Replicas:
    job: Job
    _replicas: dict[tuple[int, int], _Replica] = field(default_factory=dict)
    _made: Counter[Hashable] = field(default_factory=Counter)
    _open: dict[Hashable, dict[int, _Step]] = field(default_factory=dict)
    _reported: set[Hashable] = field(default_factory=set)

    def add(self, rank: int, model: int, group: Group, stack: Stack) -> None:
        life, _ = self.job.position(rank, group)
        self._made[rank, life] += 1
        self._replicas[rank, model] = _Replica((life, self._made[rank, life]), group, stack)

    def name(self, rank: int, model: int, names: Sequence[str]) -> None:
        if replica := self._replicas.get((rank, model)):
            replica.names = names

    def step(self, rank: int, model: int, digests: Sequence[int], owned: Sequence[int], stack: Stack) -> None:
        """Steps are paired by the collectives before them, since a rank under `join()` leaves some out."""
        if not (replica := self._replicas.get((rank, model))):
            return
        position = self.job.position(rank, replica.group)
        replica.steps_at_position = replica.steps_at_position + 1 if position == replica.position else 0
        replica.position = position
        replica.steps += 1
        key = replica.model, position, replica.steps_at_position
        steps = self._open.setdefault(key, {})
        by_name = dict(zip(replica.names, digests, strict=True))
        steps[rank] = _Step(replica, replica.steps, by_name, {replica.names[one] for one in owned}, stack)
        if len(steps) == len(replica.group.members):
            self._compare(self._open.pop(key))
        elif len(self._open) > _MOST_OPEN_STEPS:
            self._compare(self._open.pop(next(iter(self._open))))

    def conclude(self) -> None:
        for steps in self._open.values():
            self._compare(steps)

    def _compare(self, steps: dict[int, _Step]) -> None:
        (rank, ours), *others = sorted(steps.items())
        replica = ours.replica
        for other, theirs in others:
            # Optimizers with no parameter in common step a shard each, and the ranks share the results later.
            if replica.model in self._reported or ours.owned.isdisjoint(theirs.owned):
                continue
            if names := tuple(
                name for name, one in ours.digests.items() if theirs.digests.get(name, one) != one
            ):
                self._reported.add(replica.model)
                total, ranks = len(ours.digests), (rank, other)
                drift = Drift(replica.group, ranks, names, total, ours.number, ours.stack, replica.made_at)
                self.job.problems.append(drift)
