"""Compares two snapshots of torch's state, and blames each difference on the call that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_gpucheck.api.findings import Evidence, Finding, Location

Site = tuple[tuple[str, int, str], ...]  # File, line and function of the user's frames, innermost first.
_REMEMBERED = 64


@dataclass(frozen=True, eq=False)
class Switch:
    """One piece of global state."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    setters: tuple[str, ...]  # The functions of `torch._C` through which it changes.
    fix: str
    rule: Literal["state-leak", "stream-leak", "device-leak"] = "state-leak"
    per_thread: bool = False
    show: Callable[[Any], str] = str
    is_resource: bool = False  # Its value says whether something exists, and freeing that is no leak.


Snapshot = dict[Switch, Any]


class Change(NamedTuple):
    switch: Switch
    before: Any
    after: Any

    @property
    def is_leak(self) -> bool:
        return bool(self.after or not self.switch.is_resource)

    def __str__(self) -> str:
        if self.switch.is_resource:
            return f"{self.switch.name} {'behind' if self.after else 'destroyed'}"
        before, after = self.switch.show(self.before), self.switch.show(self.after)
        return f"{self.switch.name} at {after} (it was {'another' if before == after else before})"


def differences(before: Mapping[Switch, Any], after: Mapping[Switch, Any]) -> list[Change]:
    if before == after:
        return []
    return [Change(switch, old, after[switch]) for switch, old in before.items() if after[switch] != old]


@dataclass
class History:
    """The values that one switch has had, and where each was set."""

    entries: list[tuple[Any, Site]] = field(default_factory=list)

    def is_at(self, value: Any) -> bool:
        return bool(self.entries) and self.entries[-1][0] == value

    def add(self, value: Any, site: Site) -> None:
        self.entries.append((value, site))
        if len(self.entries) > _REMEMBERED:
            del self.entries[_REMEMBERED // 2]

    def go_back_to(self, value: Any) -> bool:
        """The end of a `with` block restores a value, and with it the blame for that value."""
        for index in reversed(range(len(self.entries))):
            if self.entries[index][0] == value:
                del self.entries[index + 1 :]
                return True
        return False

    def site_of(self, value: Any) -> Site:
        return next((site for old, site in reversed(self.entries) if old == value), ())


def is_import(site: Site) -> bool:
    return any(function == "<module>" for _, _, function in site)


_WHY = {
    "state-leak": "the setting is global, so later tests run with it, and pass or fail by their order.",
    "stream-leak": "later tests queue their work on that stream, unordered with what is on the default one.",
    "device-leak": "in later tests, 'cuda' with no index means that device.",
}


def findings(blamed: Iterable[tuple[Change, tuple[Location, ...]]], test: Location) -> Iterator[Finding]:
    """One per rule and line: a single call can change several switches."""
    groups: dict[tuple[str, Location], tuple[tuple[Location, ...], list[Change]]] = {}
    for change, stack in blamed:
        groups.setdefault((change.switch.rule, stack[0] if stack else test), (stack, []))[1].append(change)
    for (rule, location), (stack, changes) in groups.items():
        subject = str(location) if stack else f"the test at {location}"
        more = f", and changes {len(changes) - 1} more" if len(changes) > 1 else ""
        evidence = [Evidence("Set, and not put back before the test ended, at", stack)] if stack else []
        if more:
            evidence.append(Evidence("\n    ".join(["It leaves", *map(str, changes)])))
        details = {"settings": [change.switch.name for change in changes]}
        message = f"{subject} leaves {changes[0]}{more}"
        yield Finding(
            rule, message, location, tuple(evidence), _WHY[rule], changes[0].switch.fix, details=details
        )
