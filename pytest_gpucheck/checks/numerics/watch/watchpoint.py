"""A watchpoint and its hits: the one evaluator for live tensors and dumped ones."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint, condition_for
from pytest_gpucheck.checks.numerics.watch.targets import parse_targets

if TYPE_CHECKING:
    from numpy.typing import NDArray

HOLDS_NAN, HOLDS_INF, NO_PREVIOUS = 1, 2, 4
_ERRORS = {
    HOLDS_NAN: "it holds NaN",
    HOLDS_INF: "it holds Inf",
    NO_PREVIOUS: "the previous iteration has no value of this shape",
}
_COMPARISONS = {
    "gt": (operator.gt, ">"),
    "lt": (operator.lt, "<"),
    "ge": (operator.ge, ">="),
    "le": (operator.le, "<="),
}


@dataclass(frozen=True)
class Reading:
    """Which tensor was read, and when."""

    kind: str
    name: str
    slot: int
    iteration: int
    rank: int = 0
    test: str = ""  # In a MindSpore dump, the name of the network.


@dataclass(frozen=True)
class Verdict:
    name: str
    threshold: float
    actual: float | None  # None for an option such as `epsilon`, and where there is nothing to judge.
    hit: bool

    def __str__(self) -> str:
        statistic, _, comparison = self.name.rpartition("_")
        return f"{statistic} = {self.actual:.9g} {_COMPARISONS[comparison][1]} {self.threshold:.9g}"


@dataclass(frozen=True)
class Hit(Reading):
    watchpoint_id: int = 0
    condition: str = ""
    parameters: tuple[Verdict, ...] = ()
    error_code: int = 0  # If not 0, the tensor could not be judged: 1 NaN, 2 Inf, 4 no previous value.

    @property
    def actual(self) -> float | None:
        """The value of the first parameter that hit."""
        return next((verdict.actual for verdict in self.parameters if verdict.hit), None)

    def __str__(self) -> str:
        slot = f" slot {self.slot}" if self.slot else ""
        rank = f" on rank {self.rank}" if self.rank else ""
        subject = f"{self.kind}:{self.name or '(outermost module)'}{slot} in iteration {self.iteration}{rank}"
        if self.error_code:
            reasons = ", ".join(text for bit, text in _ERRORS.items() if self.error_code & bit)
            return (
                f"{subject} cannot be judged for {self.condition}: {reasons} (error code {self.error_code})"
            )
        return f"{subject} hits {self.condition}: {', '.join(str(v) for v in self.parameters if v.hit)}"


class Watchpoint:
    def __init__(
        self, targets: str | Iterable[str], condition: str | int, given: Mapping[str, object]
    ) -> None:
        self.id = 0
        self.hits: list[Hit] = []
        self.readings = 0  # The tensors that it has judged.
        self.targets = parse_targets(targets)
        self.condition = condition_for(condition)
        self._thresholds, self._options = self.condition.resolve(given)

    @classmethod
    def parse(cls, words: Iterable[str]) -> Watchpoint:
        """From `TARGET CONDITION NAME=VALUE...`, as in an ini line or on the command line."""
        target, condition, *settings = [*words, "", ""]
        if not condition or "=" in condition:
            raise BadWatchpoint(
                "expected TARGET CONDITION [NAME=VALUE...], as in 'output:* max_gt param=1e4'."
            )
        given: dict[str, object] = {}
        for setting in filter(None, settings):
            name, equals, value = setting.lower().rstrip(",").partition("=")
            if not equals:
                raise BadWatchpoint(f"expected NAME=VALUE, not '{setting}'.")
            given[name] = None if value == "none" else value
        return cls(target, condition, given)

    def judge(
        self, reading: Reading, values: NDArray[Any], previous: NDArray[Any] | None, is_first: bool
    ) -> Hit | None:
        """`is_first`: there has been no earlier iteration, so that it is normal to have no `previous`."""
        from pytest_gpucheck.checks.numerics.watch.statistics import measure  # NumPy is slow to import.

        condition = self.condition
        if condition.compares_iterations if is_first else condition.name == "init":
            return None
        self.readings += 1
        if not condition.compares_iterations or (previous is not None and previous.shape != values.shape):
            previous = None
        statistics = measure(values, previous, self._options)
        error_code = NO_PREVIOUS if condition.compares_iterations and previous is None else 0
        if not condition.looks_for_non_finite:
            error_code |= HOLDS_NAN * bool(statistics["nan_count"]) | HOLDS_INF * bool(
                statistics["inf_count"]
            )
        verdicts = tuple(self._verdicts({} if error_code else statistics))
        if not error_code and not any(verdict.hit for verdict in verdicts):
            return None
        return Hit(
            **vars(reading),
            watchpoint_id=self.id,
            condition=condition.name,
            parameters=verdicts,
            error_code=error_code,
        )

    def _verdicts(self, statistics: Mapping[str, float]) -> Iterator[Verdict]:
        for name, threshold in self._thresholds.items():
            statistic, _, comparison = name.rpartition("_")
            actual = statistics.get(statistic)
            yield Verdict(
                name, threshold, actual, actual is not None and _COMPARISONS[comparison][0](actual, threshold)
            )
        yield from (Verdict(name, value, None, False) for name, value in self._options.items())

    def __str__(self) -> str:
        return f"{','.join(map(str, self.targets))} {self.condition.name}"


@dataclass
class Registry:
    """Watchpoints by id. Ids count from 1, unless the user chooses them."""

    by_id: dict[int, Watchpoint] = field(default_factory=dict)
    _highest: int = 0

    def add(self, watchpoint: Watchpoint, chosen: int | None = None) -> None:
        if chosen is not None and not isinstance(chosen, int):
            raise BadWatchpoint(f"an id is an integer, not {chosen!r}.")
        if chosen in self.by_id:
            raise BadWatchpoint(f"there is already a watchpoint with id {chosen}.")
        watchpoint.id = self._highest + 1 if chosen is None else chosen
        self._highest = max(self._highest, watchpoint.id)
        self.by_id[watchpoint.id] = watchpoint

    def remove(self, id: int) -> Watchpoint:
        if id not in self.by_id:
            present = ", ".join(map(str, self.by_id)) or "none"
            raise BadWatchpoint(f"there is no watchpoint with id {id!r}. Those present: {present}.")
        return self.by_id.pop(id)
