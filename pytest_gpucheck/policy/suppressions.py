"""What users write to silence a finding: comments, markers and lines of the ini file."""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_gpucheck.api import cpp, ignore_comments, text
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.api.findings import Finding, Location, from_fields
from pytest_gpucheck.api.ignore_comments import IgnoreComment
from pytest_gpucheck.settings.patterns import matches_nodeid

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_RULE_AND_PATTERN = re.compile(r"([\w-]+)(?:\s*(?:=|:(?!:))\s*|\s+)(\S.*)")


@dataclass(frozen=True, order=True)
class Suppression:
    name: str  # What a finding that it silences has in `silenced`.
    rules: tuple[str, ...]  # Empty for every rule.
    reason: str = ""
    path: str = ""  # The file that a comment or marker stands in.
    pattern: str = ""  # Of a line of the ini file.

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Suppression:
        return from_fields(cls, {**data, "rules": tuple(data["rules"])})

    def covers(self, rule: str, check: str) -> bool:
        return not self.rules or not {rule, check, "all"}.isdisjoint(self.rules)

    def applies_to(self, finding: Finding) -> bool:
        return self.covers(finding.rule, finding.check) and (
            not self.pattern or any(matches_nodeid(self.pattern, name) for name in _names_of(finding))
        )

    def silence(self, finding: Finding) -> Finding:
        return replace(finding, silenced=self.name, silenced_reason=self.reason)


def _names_of(finding: Finding) -> Iterator[str]:
    """The test, and the frames that lead to either line; not those of, say, the allocation."""
    yield finding.nodeid
    lines = {finding.location, finding.related or finding.location}
    stacks = [part.stack for part in finding.evidence if not lines.isdisjoint(part.stack)]
    for frame in lines.union(*stacks):
        yield f"{frame.path}::{frame.function}"
        if installed := re.search(r"(?:site|dist)-packages/(.*)", frame.path):
            yield f"{installed[1]}::{frame.function}"


def parse_ini_line(key: str, line: str) -> list[Suppression]:
    """`RULE[, RULE] PATTERN[, PATTERN]  # reason`; further rules and patterns may follow a comma."""
    written, reason = (*re.split(r"(?:^|\s)#", line, maxsplit=1), "")[:2]
    found: list[Suppression] = []
    waiting: list[str] = []
    for part in filter(None, map(str.strip, _COMMA_OUTSIDE_BRACKETS.split(written))):
        if re.fullmatch(r"[\w-]+", part):
            waiting.append(part.lower())
            continue
        if match := _RULE_AND_PATTERN.fullmatch(part):
            rules, pattern, waiting = (*waiting, match[1].lower()), match[2], []
        elif waiting:
            rules, pattern, waiting = tuple(waiting), part, []
        elif found:
            rules, pattern = found[-1].rules, part
        else:
            raise ValueError(
                f"'{line}' names no rule. Write 'RULE PATTERN  # reason'; the rule may be 'all'."
            )
        found.append(Suppression(f"{key} '{','.join(rules)} {pattern}'", rules, reason.strip(), "", pattern))
    if waiting:
        raise ValueError(
            f"'{line}' has no pattern after '{waiting[-1]}'. Write 'RULE PATTERN  # reason', "
            "and end a folder's name with a slash."
        )
    return found


@functools.lru_cache(maxsize=256)
def _comments(root: Path, path: str) -> list[tuple[range, IgnoreComment]]:
    if not path.endswith(cpp.SUFFIXES):
        return list(ignore_comments.in_python(linecache.getlines(str(root / path)), path))
    try:
        return list(ignore_comments.in_cpp(text.read(root / path), path))
    except BadFile:
        return []


def comment_on(root: Path, location: Location, rule: str, check: str) -> IgnoreComment | None:
    here = (comment for lines, comment in _comments(root, location.path) if location.line in lines)
    return next((comment for comment in here if comment.covers(rule, check)), None)


def comments_in(root: Path, paths: Iterable[str]) -> list[Suppression]:
    sources = (path for path in paths if path.endswith((".py", *cpp.SUFFIXES)))
    comments = (comment for path in sources for _, comment in _comments(root, path))
    return [Suppression(str(comment), comment.rules, comment.reason, comment.path) for comment in comments]


def forget_comments() -> None:
    """After a file has changed."""
    _comments.cache_clear()
