"""Matches the calls of one job's ranks as they come, and forgets those that are complete."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from pytest_gpucheck.api.wording import numbered
from pytest_gpucheck.checks.collectives import agreement
from pytest_gpucheck.checks.collectives.calls import (
    Call,
    GroupLife,
    Made,
    Meeting,
    Member,
    Series,
    Stack,
    Step,
    Verdict,
    joined,
)
from pytest_gpucheck.checks.collectives.deadlocks import Deadlocks, absentees
from pytest_gpucheck.checks.collectives.problems import Circle, Mismatch, Problem, SharedDevice, Unjudged
from pytest_gpucheck.device.distributed.events import HOST, NOBODY, Group

MOST_OPEN_CALLS = 50_000
_FIRST_LOOK = 1024  # The open calls at which to look for a deadlock unasked, so that they do not pile up.
_TOO_MANY = f"more than {MOST_OPEN_CALLS} calls were waiting for other ranks at once"
_AFTER_A_PROBLEM = "the ranks of this job fell out of step in an earlier test"
_ONLY_SIMULATED = "ranks that wait for each other on side streams, or for futures, and go on with other calls"


class Job:
    """Ranks are global ones. Of each group's problems only the first is reported: the rest may follow."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}
        self.problems: list[Problem] = []
        self.matched = 0  # Meetings.
        self.open_calls = 0
        self._series: dict[Hashable, Series] = {}
        self._reported: set[GroupLife] = set()
        self._shared: set[GroupLife] = set()
        self._next_look = _FIRST_LOOK
        self._given_up = ""
        self._has_news = False
        self._was_troubled = False  # Before the running test.

    def join(self, rank: int) -> Member:
        member = self.members[rank] = Member(rank)
        return member

    def call(self, made: Made, number: int, batch: int = 0) -> None:
        member, request = self.members[made.rank], made.request
        member.waits, member.last, self._has_news = (), made, True
        if self._given_up or not (series := self._series_of(member, made)):
            return
        position = series.counts[made.rank]
        series.counts[made.rank] += 1
        if not (meeting := series.incomplete.get(position)):
            meeting = series.incomplete[position] = Meeting(series, position)
        lane = series.life, request.arguments.peer if request.has_own_stream else NOBODY
        streams: tuple[Hashable, ...] = lane, request.stream, (HOST, request.thread)
        tails = member.tails
        if batch:  # Its calls follow what came before the batch, and not each other.
            if batch == number or request.thread not in member.batches:
                member.batches[request.thread] = {}
            before = member.batches[request.thread]
            after = [before.setdefault(stream, tails.get(stream)) for stream in streams]
        else:
            after = [tails.get(stream) for stream in streams]
        call = meeting.calls[made.rank] = Call(() if meeting.is_over else after, made, number, meeting)
        if meeting.is_over:
            call.is_done = True
            self._pass_verdict(call)
        else:
            member.open[call] = None
            member.by_number[number] = call
            self.open_calls += 1
            meeting.unready += bool(call.unfinished)
            tails[lane] = joined(tails.get(lane), call) if batch else call
            if request.holds_stream:
                waiter = streams[2 if request.arguments.kind == "barrier" else 1]
                tails[waiter] = joined(tails.get(waiter), call) if batch else call
        if len(meeting.calls) == len(series.ranks):
            del series.incomplete[position]
            self._compare(meeting)
            self.matched += 1
            if not (meeting.unready or meeting.is_over):
                self._finish([meeting])
        if self.open_calls >= self._next_look:
            self._relieve()

    def wait(self, rank: int, numbers: Sequence[int] | None, stream: int, thread: int) -> None:
        member = self.members[rank]
        calls = (
            list(member.open) if numbers is None else list(filter(None, map(member.by_number.get, numbers)))
        )
        holds_host = stream == HOST or any(call.made.request.arguments.kind == "barrier" for call in calls)
        waiter = (HOST, thread) if holds_host else stream
        member.tails[waiter] = joined(member.tails.get(waiter), *calls)

    def stall(self, rank: int, waits: tuple[tuple[int, ...], ...], is_firm: bool) -> None:
        member = self.members[rank]
        member.waits, member.waits_firmly = waits, is_firm
        self.look_for_deadlocks()

    def leave(self, rank: int, group: Group | None, has_failed: bool, stack: Stack = ()) -> None:
        self.look_for_deadlocks()  # What was stuck before a failure is no consequence of it.
        member = self.members[rank]
        member.is_excused |= has_failed
        member.waits, member.left_at = (), stack
        if group:
            member.destroyed[group] += 1
        else:
            member.has_ended = True
        self.look_for_deadlocks()

    def give_up(self, reason: str) -> None:
        self._given_up, self._has_news = reason, True
        self._finish(self._open_meetings())
        self._series.clear()

    def position(self, rank: int, group: Group) -> tuple[GroupLife, int]:
        """How many collectives the rank has made in the group."""
        life = self.members[rank].life_of(group)
        return life, series.counts[rank] if (series := self._series.get(life)) else 0

    def look_for_deadlocks(self) -> None:
        if not self.open_calls:
            return
        for meeting in self._open_meetings():
            if excused := [one.rank for one in absentees(meeting, self.members) if one.is_excused]:
                self._end(meeting, Verdict(f"{numbered('rank', excused)} failed before making it"))
        deadlocks = Deadlocks(self.members)
        doomed = [meeting for meeting in self._open_meetings() if meeting in deadlocks.doomed]
        for meeting in doomed:
            self._compare(meeting)
        blames_simulator = False
        for cause, meetings in deadlocks.causes():
            if isinstance(cause, Circle) and not deadlocks.is_certain(cause):
                blames_simulator = True
                self.problems.append(Unjudged(f"the simulated GPU cannot run {_ONLY_SIMULATED}"))
            elif self._reported.isdisjoint(meeting.series.life for meeting in meetings) and not (
                isinstance(cause, Circle) and any(self.members[one.awaited].is_excused for one in cause.links)
            ):
                self.problems.append(cause)
        self._reported.update(meeting.series.life for meeting in deadlocks.stuck)
        for meeting in doomed:
            if absent := [one.rank for one in absentees(meeting, self.members)]:
                verdict = Verdict(f"{numbered('rank', absent)} left the group without making it")
            elif blames_simulator:
                verdict = Verdict(_ONLY_SIMULATED, blames_simulator=True)
            else:
                verdict = Verdict(
                    f"it lacks {numbered('rank', meeting.missing)}, and ranks wait for each other"
                )
            self._end(meeting, verdict)
        # The simulator gets through these, and so must we, to see where it then stops.
        self._finish([meeting for meeting in deadlocks.stuck if not meeting.missing])

    def conclude(self) -> None:
        """Says what is still open at a test's end. The job may go on afterwards."""
        self.look_for_deadlocks()
        has_news, self._has_news = self._has_news, False
        meetings = self._open_meetings()
        for meeting in meetings:
            self._compare(meeting)
        missing = {rank for one in meetings if one.series.life not in self._reported for rank in one.missing}
        was_troubled, self._was_troubled = self._was_troubled, bool(self._reported)
        if not has_news:
            return
        if self._given_up or was_troubled:
            self.problems.append(Unjudged(self._given_up or _AFTER_A_PROBLEM))
        elif unknown := missing - self.members.keys():
            self.problems.append(Unjudged(_no_log(unknown)))
        elif missing and not any(member.is_excused for member in self.members.values()):
            self.problems.append(
                Unjudged(f"a call was still waiting for {numbered('rank', missing)} at the end")
            )

    def _series_of(self, member: Member, made: Made) -> Series | None:
        group, arguments = made.request.group, made.request.arguments
        life, ranks = member.life_of(group), group.members
        key: Hashable = life
        if arguments.is_to_one_peer:
            if (peer := ranks[arguments.peer]) == made.rank:
                return None
            ranks = (made.rank, peer) if arguments.kind == "send" else (peer, made.rank)
            key = life, ranks
        return self._series.get(key) or self._series.setdefault(key, Series(life, ranks))

    def _open_meetings(self) -> list[Meeting]:
        """Each series in its order."""
        meetings = {call.meeting: None for member in self.members.values() for call in member.open}
        return sorted(meetings, key=lambda meeting: meeting.position)

    def _compare(self, meeting: Meeting) -> None:
        series = meeting.series
        calls = [call.made for _, call in sorted(meeting.calls.items())]
        if series.life not in self._shared and (sharing := agreement.sharing_a_gpu(calls)):
            self._shared.add(series.life)
            self.problems.append(SharedDevice(sharing))
        if series.life in self._reported:
            return
        if found := agreement.disagreement(calls):
            self._reported.add(series.life)
            self.problems.append(Mismatch(*found, tuple(calls), meeting.position, series.last_agreed))
            for call in calls:
                self.members[call.rank].is_excused = True
        elif len(calls) == len(series.ranks):
            series.last_agreed = calls[0]

    def _end(self, meeting: Meeting, verdict: Verdict) -> None:
        """For one that lacks a call. Its ranks get an error, which excuses what they then leave undone."""
        self._compare(meeting)
        meeting.verdict = verdict
        for call in meeting.calls.values():
            self._pass_verdict(call)
        self._finish([meeting])

    def _pass_verdict(self, call: Call) -> None:
        if (verdict := call.meeting.verdict) and call.made.request.arguments.kind != "send":
            member = self.members[call.made.rank]
            member.verdicts[call.number], member.is_excused = verdict, True

    def _finish(self, meetings: Iterable[Meeting]) -> None:
        """And all that they held up."""
        finishing: list[Step] = []

        def finish(meeting: Meeting) -> None:
            if not meeting.is_over:
                meeting.is_over = True
                self.open_calls -= len(meeting.calls)
                for rank, call in meeting.calls.items():
                    member = self.members[rank]
                    del member.open[call]
                    if member.by_number.get(call.number) is call:
                        del member.by_number[call.number]
                    call.is_done = True
                    finishing.append(call)
                if len(meeting.calls) == len(meeting.series.ranks):
                    meeting.calls.clear()  # They refer to it, and would wait for the garbage collector.

        for meeting in meetings:
            finish(meeting)
        while finishing:
            done = finishing.pop()
            followers, done.followers = done.followers, []
            for step in followers:
                step.unfinished -= 1
                if step.unfinished or step.is_done:
                    continue
                if not isinstance(step, Call):
                    step.is_done = True
                    finishing.append(step)
                    continue
                step.meeting.unready -= 1
                if not (step.meeting.unready or step.meeting.missing):
                    finish(step.meeting)

    def _relieve(self) -> None:
        self.look_for_deadlocks()
        self._next_look = min(max(_FIRST_LOOK, 2 * self.open_calls), self.open_calls + MOST_OPEN_CALLS // 4)
        if self.open_calls > MOST_OPEN_CALLS:
            meetings = self._open_meetings()
            for meeting in meetings:
                self._compare(meeting)
            unknown = {rank for meeting in meetings for rank in meeting.missing} - self.members.keys()
            self.give_up(_no_log(unknown) if unknown else _TOO_MANY)


def _no_log(ranks: Iterable[int]) -> str:
    return f"there is no log of {numbered('rank', ranks)}: only ranks that the test starts here keep one"
