"""The comment `gpucheck: ignore[RULE, ...] reason`, in any language. Imports neither pytest nor torch."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.settings.settings import names

# An unclosed bracket is no match: it must not pass for the form that silences every rule.
_COMMENT = re.compile(r"\bgpucheck\s*:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w-]|\s*\[))(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class IgnoreComment:
    path: str  # As in `Location`.
    line: int
    rules: tuple[str, ...]  # Empty for every rule.
    reason: str

    def __str__(self) -> str:
        return f"the comment at {self.path}:{self.line}"

    def covers(self, rule: str) -> bool:
        return not self.rules or rule in self.rules

    def silence(self, finding: Finding) -> Finding:
        """The finding, marked so that the comment counts as used."""
        return replace(finding, silenced=str(self), silenced_reason=self.reason)


def parse(comment: str, path: str, line: int) -> IgnoreComment | None:
    """`comment` is the text of one comment, with or without its delimiters."""
    if not (match := _COMMENT.search(comment)):
        return None
    reason = match[2].partition("*/")[0].strip(" \t\r\\#:-")
    return IgnoreComment(path, line, tuple(names(match[1] or "")), reason)
