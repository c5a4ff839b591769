"""The conditions and their parameters, with the numbers that MindSpore's debugger gives them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_gpucheck.settings.settings import unknown_name


class BadWatchpoint(ValueError):
    """The message says what is wrong, and what is accepted."""


@dataclass(frozen=True)
class Condition:
    number: int
    name: str
    # Named STATISTIC_COMPARISON, with the default or None. A watchpoint hits if any that is set does.
    thresholds: Mapping[str, float | None] = field(default_factory=dict)
    options: Mapping[str, float] = field(default_factory=dict)  # They shape a statistic.
    fixed: str = ""  # A threshold of 0 that cannot be set.

    @property
    def compares_iterations(self) -> bool:
        return self.name in ("change_too_large", "change_too_small", "not_changed")

    @property
    def looks_for_non_finite(self) -> bool:
        return self.name in ("has_nan", "has_inf", "general_overflow", "is_overflow")

    def resolve(self, given: Mapping[str, object]) -> tuple[dict[str, float], dict[str, float]]:
        """The thresholds that are set, and the options."""
        values: dict[str, float | None] = {**self.thresholds, **self.options}
        accepted = [*(["param"] if self.name in self.thresholds else []), *values]
        for name, value in given.items():
            if not accepted:
                raise BadWatchpoint(f"{self.name} takes no parameters, but got '{name}'.")
            if name not in accepted:
                raise BadWatchpoint(f"{self.name}: {unknown_name('parameter', name, accepted)}")
            if value is not None or name in self.thresholds:
                values[self.name if name == "param" else name] = (
                    None if value is None else _number(name, value)
                )
        known = {name: value for name, value in values.items() if value is not None}
        thresholds = {name: known[name] for name in self.thresholds if name in known}
        if self.thresholds and not thresholds:
            choices = " or ".join(name for name in accepted if name not in self.options)
            raise BadWatchpoint(f"{self.name} needs a threshold: give {choices}.")
        if known.get("range_start_inclusive", 0) > known.get("range_end_inclusive", 0):
            raise BadWatchpoint("range_start_inclusive is above range_end_inclusive.")
        return thresholds or {self.fixed: 0.0}, {name: known[name] for name in self.options}


def _number(name: str, value: object) -> float:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        number = math.nan
    if math.isnan(number):
        raise BadWatchpoint(f"{name} must be a number, not {value!r}.")
    if "percentage" in name and not 0 <= number <= 100:
        raise BadWatchpoint(f"{name} must be between 0 and 100, not {number:g}.")
    if name in ("epsilon", "rtol", "atol") and number < 0:
        raise BadWatchpoint(f"{name} cannot be negative.")
    return number


def _unset(*names: str) -> dict[str, float | None]:
    return dict.fromkeys(names)


_SIMPLE = [
    f"{statistic}_{side}" for statistic in ("max", "min", "max_min", "mean", "sd") for side in ("gt", "lt")
]
CONDITIONS = (
    Condition(0, "has_nan", fixed="nan_count_gt"),
    Condition(1, "has_inf", fixed="inf_count_gt"),
    Condition(2, "is_overflow", fixed="non_finite_count_gt"),
    *(Condition(number, name, _unset(name)) for number, name in enumerate(_SIMPLE, 3)),
    Condition(13, "general_overflow", fixed="non_finite_count_gt"),
    Condition(14, "init", {"zero_percentage_ge": 100.0, **_unset("max_gt", "min_lt")}),
    Condition(15, "too_large", _unset("abs_mean_gt", "max_gt", "min_gt", "mean_gt")),
    Condition(16, "too_small", _unset("abs_mean_lt", "max_lt", "min_lt", "mean_lt")),
    Condition(17, "all_zero", {"zero_percentage_ge": 100.0}),
    Condition(18, "change_too_large", {"abs_mean_update_ratio_gt": 0.1}, {"epsilon": 1e-9}),
    Condition(19, "change_too_small", {"abs_mean_update_ratio_lt": 1e-4}, {"epsilon": 1e-9}),
    Condition(20, "not_changed", options={"rtol": 1e-5, "atol": 1e-8}, fixed="changed_count_le"),
    Condition(
        21,
        "range",
        _unset("range_percentage_lt", "range_percentage_gt", "max_min_lt", "max_min_gt"),
        {"range_start_inclusive": -math.inf, "range_end_inclusive": math.inf},
    ),
)


def condition_for(name_or_number: str | int) -> Condition:
    wanted = str(name_or_number).strip().lower()
    for condition in CONDITIONS:
        if wanted in (condition.name, str(condition.number)):
            return condition
    raise BadWatchpoint(unknown_name("condition", wanted, [condition.name for condition in CONDITIONS]))
