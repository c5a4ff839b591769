"""Turns a race into a finding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.checks.races import advice
from pytest_gpucheck.checks.races.names import Names, verb
from pytest_gpucheck.checks.races.race import Doubt, Race
from pytest_gpucheck.checks.races.timeline import timeline
from pytest_gpucheck.device.events import READ_SOME, UNSEEN, UNSEEN_READ, WRITE_SOME, Event
from pytest_gpucheck.device.footprints import Shape


def findings(races: Iterable[Race], names: Names, test_location: Location) -> Iterator[Finding]:
    """Where no wait fell short, one before a stream's first use of a write serves its later uses too."""
    firsts: dict[tuple[str, int, int], Finding] = {}
    for race in sorted(races, key=lambda race: race.later.tick):
        one = _finding(race, names, test_location)
        if not (one.fix_at or race.free):
            first = firsts.setdefault((race.rule, race.earlier.tick, race.later.stream), one)
            if first.location != one.location and first.related == one.related:
                one = replace(one, fix=first.fix, fix_at=first.location)
        yield one


def _finding(race: Race, names: Names, test_location: Location) -> Finding:
    earlier, later = race.earlier, race.later
    blamed = race.free if race.free and race.rule == "reuse-race" else later
    # A free can come from a thread with no Python frames, or after the test function has returned.
    at = names.line(blamed.site) or names.line(earlier.site) or test_location
    doing = "writing" if verb(earlier) == "write" else "reading"
    unfinished = f"that {names.where(earlier.site)} may still be {doing}"
    if race.rule == "reuse-race":
        message = f"{at} frees a tensor {unfinished} on another stream"
    elif race.rule == "host-race":
        message = f"{at} {verb(later)}s pinned memory {unfinished}"
    elif race.free:
        message = f"{at} writes a new tensor, which can be in memory {unfinished}"
    else:
        message = f"{at} {verb(later)}s a tensor {unfinished}"
    details = {"earlier": _plain(earlier, names), "timeline": timeline(race, names)}
    if race.rule != "reuse-race":
        details["later"] = _plain(later, names)
    fix, fix_at = advice.fix(race, names, at)
    return Finding(
        race.rule,
        message,
        at,
        _evidence(race, names),
        advice.why(race, names),
        fix,
        names.line(earlier.site),
        race.count,
        details,
        fix_at=fix_at if fix_at != at else None,
    )


def reason(doubt: Doubt, names: Names) -> str:
    """Why a test with this pair counts as not checked."""
    pair = f"{names.where(doubt.later.site)} may race with {names.where(doubt.earlier.site)}"
    for access in doubt:
        if access.kind in (UNSEEN, UNSEEN_READ):
            if names.operator(access).startswith("c10d::"):
                return f"{pair}: this torch does not show its own waits for {names.operator(access)}"
            on_device = names.tap.layout(access.layout).device >= 0
            advice = "; say what it does with declare_access" if on_device else ""
            return f"{pair}: {names.operator(access)} gives the memory to code that we cannot see{advice}"
    partly = next(access for access in doubt if access.kind in (READ_SOME, WRITE_SOME))
    advice = "" if names.simulated else "; the simulated GPU can tell (--gpucheck-device=sim)"
    return f"{pair}: we do not know which elements {names.operator(partly)} uses{advice}"


def _evidence(race: Race, names: Names) -> tuple[Evidence, ...]:
    earlier, later = race.earlier, race.later
    first = Evidence(f"Earlier {verb(earlier)} {names.access(earlier)}", names.stack(earlier.site))
    if race.free and race.rule == "reuse-race":
        freed = names.stack(race.free.site)
        reused = f"Next allocation on {names.stream_in_full(later.stream)}, which can take the freed memory"
        return (
            Evidence("Freed" if freed else "Freed outside your code, as when a function returns", freed),
            first,
            Evidence(reused, names.stack(later.site)),
            _tensor(earlier, names),
        )
    second = Evidence(f"{verb(later).title()} {names.access(later)}", names.stack(later.site))
    if race.free:
        freed_by = Evidence("The tensor of that earlier access was freed", names.stack(race.free.site))
        return second, first, freed_by, _tensor(later, names)
    shown = later if names.tap.layout(later.layout).dtype else earlier  # A NumPy array's has no name.
    return second, first, _tensor(shown, names, _shared_bytes(earlier, later, names) * (shown is later))


def _tensor(access: Event, names: Names, shared: str = "") -> Evidence:
    origin = names.stack(access.origin)[:1]
    return Evidence(f"The tensor: {names.tensor(access)}{shared}" + ", allocated at" * bool(origin), origin)


def _bounds(access: Event, names: Names) -> tuple[int, int]:
    return access.start, access.start + Shape.of(names.tap.layout(access.layout)).span


def _shared_bytes(earlier: Event, later: Event, names: Names) -> str:
    one, two = _bounds(earlier, names), _bounds(later, names)
    layouts = [names.tap.layout(access.layout) for access in (earlier, later)]
    if one == two or any(layout.part for layout in layouts) or Shape.of(layouts[1]).has_gaps:
        return ""
    return f", of which bytes {max(one[0], two[0]) - two[0]} to {min(one[1], two[1]) - 1 - two[0]} are shared"


def _plain(access: Event, names: Names) -> dict[str, Any]:
    return {
        "access": verb(access),
        "operator": names.operator(access),
        "arguments": names.arguments(access),
        "stream": names.stream(access.stream),
        "tensor": names.tensor(access),
        # In a pool that graphs share, `start` is an address.
        "bytes": list(_bounds(access if access.subject > 0 else access._replace(start=0), names)),
    }
