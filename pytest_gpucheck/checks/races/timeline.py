"""The steps around a race, for drawing the streams as lanes."""

from __future__ import annotations

from typing import Any

from pytest_gpucheck.checks.races.names import Names
from pytest_gpucheck.checks.races.race import Race
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import HOST, Event

_STEPS_BEFORE, _STEPS_AT_EACH_END = 4, 10
_STEPS = {
    events.ALLOCATE: ("allocate", "allocate"),
    events.FREE: ("free", "free"),
    events.RECORD: ("record", "record event"),
    events.WAIT: ("wait", "wait"),
    events.SYNC_EVENT: ("synchronize", "synchronize event"),
    events.SYNC_STREAM: ("synchronize", "synchronize stream"),
    events.SYNC_DEVICE: ("synchronize", "synchronize device"),
}


def timeline(race: Race, names: Names) -> dict[str, Any]:
    shown = _chosen(race)
    lanes = sorted({_lane(event) for event in shown}, key=lambda lane: (lane == HOST, names.stream(lane)))
    steps = []
    for index, event in enumerate(shown):
        kind, label = _STEPS.get(event.kind) or ("operator", names.operator(event))
        where, after = str(names.line(event.site) or ""), _waited_for(event, shown[:index])
        steps.append(
            {"lane": lanes.index(_lane(event)), "kind": kind, "label": label, "where": where, "after": after}
        )
    return {
        "lanes": [names.stream(lane) for lane in lanes],
        "steps": steps,
        "earlier": shown.index(race.earlier),
        "later": shown.index(race.later),
    }


def _lane(event: Event) -> int:
    return HOST if event.kind == events.SYNC_STREAM else event.stream


def _chosen(race: Race) -> list[Event]:
    """One step per operator. Of a long stretch between the two accesses, only its ends."""
    streams = {race.earlier.stream, race.later.stream, HOST}
    by_tick = {
        event.tick: event
        for event in race.surroundings
        if event.stream in streams
        and (event.kind <= events.WRITE_SOME or events.RECORD <= event.kind <= events.SYNC_DEVICE)
        and event.tick < race.later.tick
    }
    before = [event for tick, event in sorted(by_tick.items()) if tick < race.earlier.tick]
    between = [event for tick, event in sorted(by_tick.items()) if tick > race.earlier.tick]
    del between[_STEPS_AT_EACH_END:-_STEPS_AT_EACH_END]
    if race.free:
        between = sorted([*between, race.free], key=lambda event: event.tick)
    return [*before[-_STEPS_BEFORE:], race.earlier, *between, race.later]


def _waited_for(wait: Event, before: list[Event]) -> int | None:
    for index, event in reversed(list(enumerate(before))):
        if wait.kind in (events.WAIT, events.SYNC_EVENT):
            if event.kind == events.RECORD and event.subject == wait.subject:
                return index
        elif wait.kind == events.SYNC_STREAM and _lane(event) == wait.stream:
            return index
    return None
