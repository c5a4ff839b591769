"""Finds the wait that was meant to order a race's two accesses. It is where the fix belongs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.checks.races.names import Names
from pytest_gpucheck.checks.races.race import Race
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import HOST, Event

_HOST_WAITS = (events.SYNC_EVENT, events.SYNC_STREAM, events.SYNC_DEVICE)
# Many operators wait too, such as item(), but nobody wrote those to order anything.
_IS_MEANT = re.compile(r"(\b|_)(synchronize|wait|wait_stream|wait_event)\(")


@dataclass(frozen=True)
class ShortWait:
    event: Event
    line: Location
    record: Event | None  # What it waited for, if that was an event whose record is still known.


def short_wait(race: Race, names: Names) -> ShortWait | None:
    """The first one after the earlier access, so that all the races with that access agree on it."""
    if race.rule == "reuse-race":
        return None
    last = (race.stale_wait, race.reversed_wait, race.other_wait, race.host_wait)
    waits = {*race.surroundings, *(one.wait for one in last if one)}
    between = [wait for wait in waits if race.earlier.tick < wait.tick < race.later.tick]
    # A host that waits at all is a likelier culprit in a race of the host's than a stream that does.
    by_host = race.later.stream == HOST
    for wait in sorted(between, key=lambda wait: (by_host and wait.kind == events.WAIT, wait.tick)):
        line = names.line(wait.site) if _could_have_ordered(wait, race) else None
        if line and _IS_MEANT.search(line.source):
            known = [one.record for one in last if one and one.wait == wait]
            return ShortWait(wait, line, known[0] if known else _record_of(wait, race))
    return None


def _record_of(wait: Event, race: Race) -> Event | None:
    records = (one for one in reversed(race.surroundings) if one.kind == events.RECORD)
    return next((one for one in records if one.subject == wait.subject and one.tick < wait.tick), None)


def _could_have_ordered(wait: Event, race: Race) -> bool:
    if wait.kind != events.WAIT:
        return wait.kind in _HOST_WAITS
    if wait.stream != race.earlier.stream:
        return race.later.stream in (wait.stream, HOST)
    # It points the other way. If the same line came before the access too, it has a job of its own.
    is_routine = any(one.site == wait.site and one.tick < race.earlier.tick for one in race.surroundings)
    return bool(race.reversed_wait and race.reversed_wait.wait == wait) and not is_routine
