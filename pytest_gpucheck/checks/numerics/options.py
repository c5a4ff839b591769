"""The ini keys, options and marker of the numerics check."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pytest_gpucheck.settings.settings import Setting

if TYPE_CHECKING:
    import pytest

    from pytest_gpucheck.checks.numerics.watch.watchpoint import Watchpoint

MARKER = "gpucheck_watch"
MARKERS = {
    MARKER: "(target, condition, **parameters): fail this test if a watched tensor meets the condition."
}
_ONE_WATCHPOINT = re.compile(r"[^\s,]\S*(?:\s(?:(?!,\w+:).)*)?")  # Targets, then all up to the next target.


def from_line(line: str) -> Watchpoint:
    from pytest_gpucheck.checks.numerics.watch.watchpoint import Watchpoint

    return Watchpoint.parse(line.split())


def from_marker(marker: pytest.Mark) -> tuple[Watchpoint, dict[str, Any]]:
    """The watchpoint, and the arguments that say how to add it."""
    from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint
    from pytest_gpucheck.checks.numerics.watch.watchpoint import Watchpoint

    given = dict(zip(("target", "condition"), marker.args, strict=False)) | dict(marker.kwargs)
    if len(marker.args) > 2 or not {"target", "condition"} <= given.keys():
        raise BadWatchpoint(f"expected {MARKER}(TARGET, CONDITION, NAME=VALUE, ...).")
    how: dict[str, Any] = {name: given.pop(name) for name in ("module", "fail", "id") if name in given}
    return Watchpoint(given.pop("target"), given.pop("condition"), given), how


def _watch_lines(lines: Iterable[str]) -> list[str]:
    """In a normal form, one watchpoint each: people also separate them, and their parts, with commas."""
    kept: list[str] = []
    for line in lines:
        text = re.sub(r"\s*=\s*", "=", re.split(r"(?:^|\s)#", line)[0])
        kept += map(str.strip, _ONE_WATCHPOINT.findall(re.sub(r"\s*,\s*", ",", text)))
    kept = [re.sub(r",(?=\w+=)", " ", line).rstrip(",") for line in kept]
    for line in kept:
        try:
            from_line(line)
        except ValueError as error:
            raise ValueError(f"'{line}': {error}") from None
    return kept


def _dump_targets(given: str | Iterable[str]) -> list[str]:
    """A pattern with no kind stands for every kind."""
    from pytest_gpucheck.checks.numerics.watch.targets import KINDS, Target

    text = given if isinstance(given, str) else " ".join(given)
    patterns = text.replace(",", " ").split() or ["*"]
    spelt_out = [
        [pattern] if ":" in pattern else [f"{kind}:{pattern}" for kind in KINDS] for pattern in patterns
    ]
    return [str(Target.parse(target)) for targets in spelt_out for target in targets]


WATCH: Setting[list[str]] = Setting(
    "gpucheck_watch",
    "Watchpoints for every test, one per line: TARGET CONDITION [NAME=VALUE...].",
    [],
    "linelist",
    clean=_watch_lines,
)
DUMP = Setting(
    "gpucheck_dump",
    "Write each iteration's tensors to this folder, as .npy files.",
    "",
    metavar="DIR",
    is_path=True,
)
DUMP_ONLY: Setting[list[str]] = Setting(
    "gpucheck_dump_only",
    "The tensors to dump, such as 'grad:*,output:encoder.*'. By default, all.",
    ["param:*", "grad:*", "buffer:*", "input:*", "output:*"],
    "linelist",
    metavar="PATTERN",
    clean=_dump_targets,
)
SETTINGS = (WATCH, DUMP, DUMP_ONLY)
