"""Why two accesses are unordered, and what to add."""

from __future__ import annotations

from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.checks.races.names import Names, verb
from pytest_gpucheck.checks.races.race import Race, Wait
from pytest_gpucheck.checks.races.short_waits import ShortWait, short_wait
from pytest_gpucheck.device import events


def why(race: Race, names: Names) -> str:
    source, waiter = names.stream(race.earlier.stream), names.stream(race.later.stream)
    access = verb(race.earlier)
    if race.rule == "host-race":
        cause = (
            f"a non_blocking copy returns before it is done, and the host has not waited for {source} since."
        )
    elif race.rule == "reuse-race":
        cause = f"freed memory goes straight back to {waiter}, which has not waited for {source} since."
    else:
        cause = f"{waiter} has not waited for {source} since the {access}, and neither has the host."
        if race.free:
            cause = (
                f"a new tensor can get memory that {source} has freed and is still using.\n{_sentence(cause)}"
            )
    return "\n".join(filter(None, [cause, _near_miss(race, names)]))


def fix(race: Race, names: Names, at: Location) -> tuple[str, Location]:
    """The advice, and the line that it is about."""
    earlier, later = race.earlier, race.later
    stream = names.streams.get(earlier.stream)  # A blocking collective runs on one of the program's.
    is_torchs_own = stream and stream.handle and not stream.created
    if names.operator(earlier).startswith("c10d::") and is_torchs_own and race.rule != "reuse-race":
        return f"before {at}, call wait() on the work of the collective at {names.where(earlier.site)}", at
    source = names.expression(earlier, at)
    if race.rule == "reuse-race":
        owner = names.expression(later, at)
        return (
            f"before {at}, call record_stream({source}) on the tensor,\n"
            f"or keep the tensor alive until after {owner}.wait_stream({source})"
        ), at
    wait = short_wait(race, names)
    mended = wait and _fix_at(wait, race, names)
    # A placeholder at the wait helps less than a name at the access.
    if wait and mended and (not _has_placeholder(mended) or _has_placeholder(source)):
        return mended, wait.line
    if race.rule == "host-race":
        return f"before {at}, add {source}.synchronize(), or synchronize an event recorded after the copy", at
    in_backward = later.thread == events.ENGINE_THREAD  # It runs on the forward's stream.
    return (
        f"before {at}, add {names.expression(later, at, is_current=not in_backward)}.wait_stream({source})",
        at,
    )


def _fix_at(wait: ShortWait, race: Race, names: Names) -> str:
    at, event = wait.line, wait.event
    if event.kind == events.SYNC_DEVICE:
        device = names.streams[race.earlier.stream].device
        return (
            f"at {at}, wait for cuda:{device} too: add torch.cuda.synchronize({device}).\n"
            "A synchronize waits for one device, so in general pass it the device of each tensor"
        )
    source = names.expression(race.earlier, at)
    if race.later.stream == events.HOST or event.kind != events.WAIT:
        return f"at {at}, also make the host wait: add {source}.synchronize()"
    waits, waited_for = names.variables.of_wait(at)
    if event.stream == race.earlier.stream:
        waiter = waited_for or names.expression(race.later, at)
        return f"at {at}, wait the other way round: add {waiter}.wait_stream({waits or source})"
    added = f"add {waits or names.expression(race.later, at)}.wait_stream({source})"
    if wait.record and wait.record.stream == race.earlier.stream:
        record, access = names.where(wait.record.site), names.where(race.earlier.site)
        return f"at {at}, {added},\nor move the record at {record} to after {access}"
    return f"at {at}, {added}"


def _has_placeholder(text: str) -> bool:
    return "<stream " in text


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _near_miss(race: Race, names: Names) -> str:
    source, waiter = names.stream(race.earlier.stream), names.stream(race.later.stream)
    access, stale = verb(race.earlier), race.stale_wait
    if race.kept_for:
        return f"record_stream names {' and '.join(map(names.stream, race.kept_for))}, not {source}."
    if stale and stale.record and stale.wait.tick > race.earlier.tick:
        wait, record = names.where(stale.wait.site), names.where(stale.record.site)
        return f"The wait at {wait} is for an event that {record} recorded before the {access}."
    if (wait_back := race.reversed_wait) and not stale:
        wait = names.where(wait_back.wait.site)
        return f"The wait at {wait} points the other way: {source} waits for {waiter}."
    short = short_wait(race, names)
    is_the_hosts = (
        short and short.event.kind != events.WAIT and (short.record or short.event.kind != events.SYNC_EVENT)
    )
    if host := Wait(short.event, short.record) if short and is_the_hosts else race.host_wait:
        if host.wait.kind == events.SYNC_DEVICE:
            covered = f"cuda:{host.wait.subject}"
        else:
            covered = names.stream((host.record or host.wait).stream)
        return f"The host's wait at {names.where(host.wait.site)} covers only {covered}."
    if (other := race.other_wait) and other.record:
        return f"The wait at {names.where(other.wait.site)} is for {names.stream(other.record.stream)}."
    if race.rule == "host-race":
        for event in race.surroundings:
            if event.kind == events.WAIT and event.tick > race.earlier.tick:
                return f"The wait at {names.where(event.site)} holds back a stream, not the host."
    if stale:
        return f"Its last wait for {source}, at {names.where(stale.wait.site)}, came before the {access}."
    return ""
