"""Proves from who waits for whom that some calls can never complete. Time plays no part."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from pytest_gpucheck.checks.collectives.calls import Call, Meeting, Member, Step
from pytest_gpucheck.checks.collectives.problems import Abandoned, Circle, Link

Members = Mapping[int, Member]


def absentees(meeting: Meeting, members: Members) -> list[Member]:
    """Those that have left without making their call."""
    missing = (members[rank] for rank in meeting.missing if rank in members)
    return [member for member in missing if member.has_left(meeting.series.life)]


def _halted(members: Members) -> set[int]:
    """The largest set of ranks of which each thread waits for a call from one of them, or from nobody."""

    def is_hopeless(call: Call | None) -> bool:
        return bool(
            call and (not halted.isdisjoint(call.meeting.missing) or absentees(call.meeting, members))
        )

    def may_go_on(member: Member) -> bool:
        return not all(any(is_hopeless(member.by_number.get(n)) for n in numbers) for numbers in member.waits)

    halted = {rank for rank, member in members.items() if member.waits}
    while moving := {rank for rank in halted if may_go_on(members[rank])}:
        halted -= moving
    return halted


def _stuck(meetings: Collection[Meeting], doomed: Collection[Meeting]) -> set[Meeting]:
    """Those that are left if every call that can still come does come, and is ready."""
    stuck = set(meetings)
    unready = {meeting: meeting.unready for meeting in meetings}
    unfinished: dict[Step, int] = {}
    finishing: list[Step] = []

    def try_to_finish(meeting: Meeting) -> None:
        if not unready[meeting] and meeting not in doomed:
            stuck.remove(meeting)
            finishing.extend(meeting.calls.values())

    for meeting in meetings:
        try_to_finish(meeting)
    while finishing:
        for step in finishing.pop().followers:
            unfinished[step] = unfinished.get(step, step.unfinished) - 1
            if unfinished[step] or step.is_done:
                continue
            if isinstance(step, Call):
                unready[step.meeting] -= 1
                try_to_finish(step.meeting)
            else:
                finishing.append(step)
    return stuck


def _suspicion(link: Link) -> tuple[bool, int, bool, int]:
    """Least first. The barrier that ends a program is stuck in most deadlocks, and the cause of few."""
    request = link.call.request
    is_collective = not request.arguments.is_to_one_peer
    return is_collective, len(request.group.members), request.arguments.kind == "barrier", link.call.rank


class Deadlocks:
    """Those of one moment. Meetings that an excused member has left must be over already."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._halted = _halted(members)
        meetings = {call.meeting for member in members.values() for call in member.open}
        # These lack a call that will never be made.
        self.doomed = {m for m in meetings if absentees(m, members) or not self._halted.isdisjoint(m.missing)}
        self.stuck = _stuck(meetings, self.doomed)
        self._oldest = {
            rank: call
            for rank, member in sorted(members.items())
            if (call := next((call for call in member.open if call.meeting in self.stuck), None))
        }

    def causes(self) -> Iterator[tuple[Abandoned | Circle, list[Meeting]]]:
        """Follows the waits from each rank to where they end, and leaves out those that merely lead there."""
        visited: set[int] = set()
        abandoned: set[Meeting] = set()
        for rank in self._oldest:
            path: dict[int, Link] = {}
            while rank not in visited:
                visited.add(rank)
                call = self._oldest[rank]
                if absent := absentees(call.meeting, self._members):
                    if call.meeting not in abandoned:
                        abandoned.add(call.meeting)
                        yield self._abandoned(call.meeting, absent), [call.meeting]
                    break
                path[rank] = self._link(call)
                rank = path[rank].awaited
            if rank in path:
                ranks = list(path)[list(path).index(rank) :]
                links = [path[one] for one in ranks]
                first = links.index(min(links, key=_suspicion))
                yield Circle((*links[first:], *links[:first])), [self._oldest[one].meeting for one in ranks]

    def is_certain(self, circle: Circle) -> bool:
        """The simulator holds the host where a GPU holds one stream, and another might have gone on.

        That excuses only sends and receives: NCCL needs the collectives of all groups in one order.
        """
        held_loosely = (
            not (link.partner or self._members[link.awaited].waits_firmly) for link in circle.links
        )
        has_peers = (link.call.request.arguments.is_to_one_peer for link in circle.links)
        return not (any(held_loosely) and any(has_peers))

    def _link(self, call: Call) -> Link:
        """A rank's oldest stuck call is ready, so a partner is missing or queued behind a stuck call."""
        meeting = call.meeting
        for rank in meeting.missing:
            if rank in self._halted:
                return Link(call.made, rank, None)
        behind = [one for rank, one in sorted(meeting.calls.items()) if one is not self._oldest[rank]]
        partner = next((one for one in behind if self._is_held_up(one)), behind[0])
        return Link(call.made, partner.made.rank, partner.made)

    def _is_held_up(self, call: Call) -> bool:
        """Whether it is queued behind a stuck call, and is not just younger than one."""
        member = self._members[call.made.rank]
        steps: list[Step] = [one for one in member.open if one.meeting in self.stuck]
        seen: set[Step] = set()
        while steps and call not in seen:
            new = set(steps.pop().followers) - seen
            seen |= new
            steps += new
        return call in seen

    def _abandoned(self, meeting: Meeting, absent: list[Member]) -> Abandoned:
        calls = tuple(call.made for _, call in sorted(meeting.calls.items()))
        ranks = tuple(member.rank for member in absent)
        return Abandoned(calls, meeting.position, ranks, absent[0].left_at, absent[0].last)
