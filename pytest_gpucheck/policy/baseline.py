"""The baseline: findings that a project knows of, and that no longer fail its tests."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_gpucheck.api.files import BadFile, folder_locked, read_versioned, write_atomically
from pytest_gpucheck.api.findings import Finding, Location

VERSION = 1
SILENCED = "the baseline"
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


@dataclass(frozen=True, order=True)
class Site:
    """A line of code, without what changes when it moves or when the checkout does."""

    path: str
    function: str
    source: str
    scope: str = ""  # Such as "Model.forward". An entry with none covers the line in any class.

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def of(cls, location: Location, scope: str) -> Site:
        path = location.path
        if installed := re.search(r"(?:site|dist)-packages/(.*)", path):
            path = f"site-packages/{installed[1]}"
        elif path.startswith("/"):
            path = f".../{PurePosixPath(path).name}"
        comment = r"\s#.*" if path.endswith(".py") else r"//.*|/\*.*?\*/|\\$"
        return cls(path, location.function, " ".join(re.sub(comment, "", location.source).split()), scope)

    def unformatted(self) -> list[str]:
        return [self.path, self.function, "".join(self.source.split()).replace("'", '"')]

    def to_json(self) -> dict[str, str]:
        return {key: value for key, value in asdict(self).items() if value or key != "scope"}


def _outside_comprehensions(line: Location, finding: Finding) -> Location:
    """Before Python 3.12 a comprehension is a function of its own, and one baseline serves all versions."""
    stack = next((part.stack for part in finding.evidence if part.stack[:1] == (line,)), ())
    names = (frame.function for frame in stack if frame.function not in _COMPREHENSIONS)
    return replace(line, function=next(names, line.function))


@dataclass(frozen=True, order=True)
class Entry:
    site: Site
    rule: str
    related: tuple[Site, ...]  # The second line of a pair, if there is one.
    count: int = 1  # How many different lines with this text one test may meet.
    tests: tuple[str, ...] = ()  # Only to tell when the entry is obsolete: it covers every test.

    @classmethod
    def of(cls, finding: Finding) -> Entry:
        lines = filter(None, (finding.location, finding.related))
        pairs = zip(lines, (*finding.scopes, "", ""), strict=False)
        site, *related = (Site.of(_outside_comprehensions(line, finding), scope) for line, scope in pairs)
        if not (site.function or site.source):  # The check knows only the file, so the test tells it apart.
            site = replace(site, function=finding.nodeid.partition("::")[2].partition("[")[0])
        return cls(site, finding.rule, tuple(related))

    @property
    def fingerprint(self) -> str:
        """Of the lines alone, whatever their scopes."""
        return self._digest(site.unformatted() for site in (self.site, *self.related))

    @property
    def key(self) -> str:
        """The same as the fingerprint where no scope is known."""
        sites = (self.site, *self.related)
        return self._digest([*site.unformatted(), *filter(None, [site.scope])] for site in sites)

    def _digest(self, sites: Iterable[list[str]]) -> str:
        # Sorted, since threads decide which of two racing lines comes first.
        return hashlib.sha256(json.dumps([self.rule, sorted(sites)]).encode()).hexdigest()[:20]

    def to_json(self) -> dict[str, Any]:
        related = {"related": self.related[0].to_json()} if self.related else {}
        return {
            "rule": self.rule,
            **self.site.to_json(),
            **related,
            "count": self.count,
            "tests": [*self.tests],
        }


def fingerprint(finding: Finding) -> str:
    return Entry.of(finding).fingerprint


def _field(data: Any, key: str, kind: type, default: Any = None) -> Any:
    if not isinstance(data, dict):
        raise ValueError("it is not an object")
    value = {name.lower(): value for name, value in data.items()}.get(key, default)
    if not isinstance(value, kind):
        raise ValueError(f"'{key}' is missing or not of the type {kind.__name__}")
    return value


def _read_site(data: Any) -> Site:
    path = _field(data, "path", str).replace("\\", "/")
    return Site(
        path, _field(data, "function", str, ""), _field(data, "source", str), _field(data, "scope", str, "")
    )


def _read_entry(data: Any) -> Entry:
    related, tests = _field(data, "related", dict, {}), _field(data, "tests", list, [])
    if not all(isinstance(test, str) for test in tests):
        raise ValueError("'tests' holds something that is not a node id")
    rule, count = _field(data, "rule", str).lower(), _field(data, "count", int, 1)
    return Entry(_read_site(data), rule, (_read_site(related),) if related else (), count, tuple(tests))


class Baseline:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        alike: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in sorted(entries):
            alike[entry.key].append(entry)
        self.entries = {
            key: replace(
                group[0],
                count=max(entry.count for entry in group),
                tests=tuple(sorted({test for entry in group for test in entry.tests})),
            )
            for key, group in alike.items()
        }

    @classmethod
    def read(cls, path: Path) -> Baseline:
        """A missing file is an empty baseline."""
        try:
            path.stat()
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError) as error:
            raise BadFile(f"cannot read the baseline: {error}.") from None
        advice = "It was left as it is."
        try:
            listed = read_versioned(path, "baseline", VERSION).get("entries")
        except BadFile as error:
            raise BadFile(f"{error} {advice}") from None
        if not isinstance(listed, list):
            raise BadFile(f"{path} is not a gpucheck baseline: it has no list of entries. {advice}")
        entries = []
        for number, data in enumerate(listed, 1):
            try:
                entries.append(_read_entry(data))
            except ValueError as error:
                raise BadFile(
                    f"entry {number} of the baseline {path} is corrupt: {error}. {advice}"
                ) from None
        return cls(entries)

    def write(self, path: Path) -> None:
        data = {"version": VERSION, "entries": [entry.to_json() for entry in self.entries.values()]}
        write_atomically(path, json.dumps(data, indent=2, ensure_ascii=False) + "\n")

    def allowances(self) -> dict[str, int]:
        return {key: entry.count for key, entry in self.entries.items()}

    def fixed(
        self, findings: Iterable[Finding], would_have_met: Callable[[str, str], bool]
    ) -> dict[str, list[str]]:
        """By key, the tests that no longer need it. `would_have_met` takes a node id and a rule."""
        met = Counter((Entry.of(finding).key, finding.nodeid) for finding in findings)
        fixed = {
            key: [
                test
                for test in entry.tests
                if met[key, test] < entry.count and would_have_met(test, entry.rule)
            ]
            for key, entry in self.entries.items()
        }
        return {key: tests for key, tests in fixed.items() if tests}

    def updated(self, findings: Iterable[Finding], fixed: Mapping[str, Collection[str]]) -> Baseline:
        """With `findings` added. An entry goes only when every test that met it is in `fixed`."""
        met: Counter[tuple[str, str]] = Counter()
        entries = []
        for finding in findings:
            entry = Entry.of(finding)
            met[place := (entry.key, finding.nodeid)] += 1
            entries.append(replace(entry, count=met[place], tests=(finding.nodeid,)))
        for key, entry in self.entries.items():
            left = set(entry.tests) - set(fixed.get(key, ()))
            if left or not entry.tests:
                entries.append(replace(entry, tests=tuple(left)))
        return Baseline(entries)


def recordable(findings: Iterable[Finding]) -> list[Finding]:
    return [f for f in findings if not f.enforced and f.silenced in ("", SILENCED)]


def update_file(path: Path, findings: Iterable[Finding], fixed: Mapping[str, Collection[str]]) -> str:
    """Returns what changed, for the summary."""
    with folder_locked(path.parent):  # Shards on one machine may update one file, so it is read again.
        old = Baseline.read(path)
        new = old.updated(recordable(findings), fixed)
        if new.entries != old.entries or not path.exists():
            new.write(path)
    added, removed = new.entries.keys() - old.entries.keys(), old.entries.keys() - new.entries.keys()
    return f"baseline: {len(added)} added, {len(removed)} removed, {len(new.entries)} in {path}"
