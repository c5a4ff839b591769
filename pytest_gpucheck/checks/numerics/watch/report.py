"""A watchpoint in a running test, and what is reported of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from pytest_gpucheck.api.findings import Evidence, Finding, Location, Result, Unchecked
from pytest_gpucheck.checks.numerics.watch.watchpoint import Hit, Reading, Watchpoint

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SHOWN_HITS = 8


@dataclass(eq=False)
class Watch:
    watchpoint: Watchpoint
    location: Location  # Where it was set; for an ini line, the test.
    fail: bool = True
    ini_line: str = ""
    first_iteration: int = 0
    unmatched: list[str] = field(default_factory=list)
    _first_hit_at: tuple[Location, ...] | None = None
    # Of two iterations at most.
    _values: dict[int, dict[Hashable, NDArray[Any]]] = field(default_factory=dict)

    def judge(
        self,
        reading: Reading,
        source: Hashable,
        values: NDArray[Any],
        stack: Callable[[], tuple[Location, ...]],
    ) -> None:
        key, now = (source, reading.kind, reading.name, reading.slot), reading.iteration
        previous = self._values.get(now - 1, {}).pop(key, None)
        is_first = now == 0
        if self.watchpoint.condition.compares_iterations:
            self._values = {now - 1: self._values.get(now - 1, {}), now: self._values.get(now, {})}
            self._values[now][key] = values
            is_first = now == self.first_iteration
        if hit := self.watchpoint.judge(reading, values, previous, is_first):
            self.watchpoint.hits.append(hit)
            if self._first_hit_at is None and not hit.error_code:
                self._first_hit_at = stack()

    def forget_values(self) -> None:
        self._values = {}

    def results(self) -> Iterator[Result]:
        hits = [hit for hit in self.watchpoint.hits if not hit.error_code]
        unjudged = [hit for hit in self.watchpoint.hits if hit.error_code]
        if hits and self.fail:
            yield self._finding(hits)
        if unjudged:
            more = f", and {len(unjudged) - 1} more" if len(unjudged) > 1 else ""
            yield Unchecked(f"{unjudged[0]}{more}")
        if not (self.watchpoint.readings or self.unmatched or self.ini_line):
            yield Unchecked(
                f"the watchpoint '{self.watchpoint}' matched a name, but never had a value to judge"
            )

    def _finding(self, hits: list[Hit]) -> Finding:
        lines = [str(hit) for hit in hits[:_SHOWN_HITS]]
        if len(hits) > _SHOWN_HITS:
            lines.append(f"and {len(hits) - _SHOWN_HITS} more")
        where = "in the ini file, for" if self.ini_line else "at"
        evidence = [
            Evidence(f"Watchpoint {self.watchpoint.id}, {self.watchpoint}, set {where}", (self.location,))
        ]
        if self._first_hit_at:
            evidence.append(Evidence("First hit during", self._first_hit_at))
        if len(hits) > 1:
            evidence.append(Evidence("\n    ".join(["All hits", *lines])))
        details = {"hits": [_as_json(hit) for hit in hits[:_SHOWN_HITS]]}
        return Finding(
            "watchpoint", lines[0], self.location, tuple(evidence), count=len(hits), details=details
        )


def _as_json(hit: Hit) -> dict[str, Any]:
    def finite(value: object) -> object:  # JSON has no infinity.
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    parameters = [
        {key: finite(value) for key, value in asdict(verdict).items()} for verdict in hit.parameters
    ]
    return {**vars(hit), "parameters": parameters}
