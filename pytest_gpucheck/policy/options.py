"""The policy's settings. Every pytest run loads this module, so it imports little."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from pytest_gpucheck.settings.settings import Setting, names, one_of

DEFAULT_BASELINE = "gpucheck-baseline.json"
UPDATE_OPTION = "--gpucheck-update-baseline"


def _severities(value: Iterable[str]) -> list[str]:
    words = names(re.sub(r"[=:]", " ", line) for line in value)
    if len(words) % 2:
        raise ValueError(f"give each rule a severity, as in 'RULE = error', not '{' '.join(words)}'.")
    clean = one_of("severity", "error", "warning", "off")
    levels = [clean("warning" if word == "warn" else word) for word in words[1::2]]
    return [f"{rule}={level}" for rule, level in zip(words[::2], levels, strict=True)]


def _ignore_lines(lines: Iterable[str]) -> list[str]:
    return [line for line in lines if _parse(line)]


def _parse(line: str) -> object:
    from pytest_gpucheck.policy.suppressions import parse_ini_line

    return parse_ini_line("", line)


SEVERITY: Setting[list[str]] = Setting(
    "gpucheck_severity",
    "'RULE = error|warning|off', one per line. A check's name or 'all' stands for its rules.",
    [],
    "linelist",
    clean=_severities,
)
IGNORE: Setting[list[str]] = Setting(
    "gpucheck_ignore",
    "'RULE PATTERN  # reason', one per line. The pattern names tests, files or FILE::FUNCTION.",
    [],
    "linelist",
    clean=_ignore_lines,
)
BASELINE = Setting(
    "gpucheck_baseline",
    f"Findings in this file do not fail. Default: {DEFAULT_BASELINE} in the root directory.",
    "",
    metavar="PATH",
    is_path=True,
)
SETTINGS: tuple[Setting[Any], ...] = (SEVERITY, IGNORE, BASELINE)
