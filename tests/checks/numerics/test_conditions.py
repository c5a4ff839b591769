"""Each condition, on plain arrays."""

import math

import numpy as np
import pytest

from pytest_gpucheck.checks.numerics.options import WATCH, from_line
from pytest_gpucheck.checks.numerics.watch.conditions import CONDITIONS, BadWatchpoint
from pytest_gpucheck.checks.numerics.watch.statistics import PIECE, measure
from pytest_gpucheck.checks.numerics.watch.watchpoint import Reading, Watchpoint

X, BEFORE = [-2.0, 0.0, 1.0, 5.0], [-2.0, 0.0, 1.0, 3.0]
SD = math.sqrt(26 / 3)


def judge(condition, values, previous=None, is_first=None, **parameters):
    watchpoint = Watchpoint("param:*", condition, parameters)
    arrays = [None if array is None else np.array(array) for array in (values, previous)]
    return watchpoint.judge(
        Reading("param", "w", 0, 1), *arrays, previous is None if is_first is None else is_first
    )


# The number, the name, a parameter, and the value of its statistic for X.
THRESHOLDS = [
    *[(3 + 2 * i + j, f"{name}_{side}", f"{name}_{side}", actual)
      for i, (name, actual) in enumerate([("max", 5), ("min", -2), ("max_min", 7), ("mean", 1), ("sd", SD)])
      for j, side in enumerate(["gt", "lt"])],
    (14, "init", "zero_percentage_ge", 25), (14, "init", "max_gt", 5), (14, "init", "min_lt", -2),
    *[(number, name, f"{statistic}_{side}", actual)
      for number, name, side in [(15, "too_large", "gt"), (16, "too_small", "lt")]
      for statistic, actual in [("abs_mean", 2), ("max", 5), ("min", -2), ("mean", 1)]],
    (17, "all_zero", "zero_percentage_ge", 25),
    (18, "change_too_large", "abs_mean_update_ratio_gt", 0.5 / (1.5 + 1e-9)),
    (19, "change_too_small", "abs_mean_update_ratio_lt", 0.5 / (1.5 + 1e-9)),
    (21, "range", "range_percentage_lt", 50), (21, "range", "range_percentage_gt", 50),
    (21, "range", "max_min_lt", 7), (21, "range", "max_min_gt", 7),
]  # fmt: skip


@pytest.mark.parametrize(("number", "name", "parameter", "actual"), THRESHOLDS)
def test_threshold_just_above_below_and_at_the_value(number, name, parameter, actual):
    previous = BEFORE if "change" in name else None
    bounds = {"range_start_inclusive": 0, "range_end_inclusive": 1} if name == "range" else {}
    below, at, above = (
        judge(number, X, previous, **{parameter: actual + step}, **bounds) for step in (-1e-6, 0, 1e-6)
    )
    hit, miss = (above, below) if parameter.endswith("_lt") else (below, above)
    assert (hit.condition, hit.actual, hit.error_code) == (name, pytest.approx(actual, rel=1e-14), 0)
    assert miss is None
    assert bool(at) == parameter.endswith("_ge")


def test_numbers_are_those_of_mindspore():
    assert [condition.number for condition in CONDITIONS] == list(range(22))


@pytest.mark.parametrize(
    ("value", "hits"), [(1, []), (math.nan, [0, 13]), (math.inf, [1, 13]), (-math.inf, [1, 13])]
)
def test_conditions_that_look_for_non_finite_values(value, hits):
    found = {number: judge(number, [0.0, value]) for number in (0, 1, 13)}
    assert [number for number, hit in found.items() if hit and not hit.error_code] == hits


def test_defaults():
    assert judge("all_zero", [0, 0]) and judge("init", [0.0]) and not judge("all_zero", [0, 1e-300])
    assert judge("change_too_large", [1.11], [1.0]) and not judge("change_too_large", [1.09], [1.0])
    assert judge("change_too_small", [1.00009], [1.0]) and not judge("change_too_small", [1.00011], [1.0])
    assert judge("not_changed", [1, 100.0009], [1, 100]) and not judge("not_changed", [1, 100.0011], [1, 100])
    assert judge("not_changed", [1.5], [1.0], rtol=0, atol=0.5)
    assert not judge("init", [0.0], zero_percentage_ge=None, max_gt=1)


def test_any_parameter_hits_and_each_has_a_verdict():
    hit = judge("too_large", X, max_gt=9, mean_gt=0)
    assert [tuple(vars(verdict).values()) for verdict in hit.parameters] == [
        ("max_gt", 9, 5, False),
        ("mean_gt", 0, 1, True),
    ]


@pytest.mark.parametrize(
    ("values", "previous", "code"),
    [
        ([math.nan], [1], 1),
        ([math.inf], [1], 2),
        ([1], [math.nan], 1),
        ([1], [1, 1], 4),
        ([math.nan, math.inf], None, 7),
    ],
)
def test_error_code_says_why_there_is_no_verdict(values, previous, code):
    hit = judge("change_too_large", values, previous, is_first=False)
    assert (hit.error_code, hit.actual) == (code, None)


def test_first_iteration_has_init_and_no_changes():
    assert judge("not_changed", X, is_first=True) is None
    assert judge("init", [0.0], is_first=False) is None


def test_one_element_and_none():
    assert judge("sd_lt", 3.0, param=1).actual == 0
    assert judge("max_lt", [], param=1) is None
    assert judge("all_zero", []) is None
    assert judge("range", [], range_percentage_lt=1).actual == 0


@pytest.mark.parametrize("seed", range(4))
def test_pieces_add_up_to_the_whole(seed):
    random = np.random.default_rng(seed)
    x, p = (random.normal(1e6, 1, random.integers(2 * PIECE, 3 * PIECE) if i else 1) for i in (1, 0))
    p = x + p * random.normal(0, 1e-8, x.size)
    found = measure(x, p, {"epsilon": 0})
    expected = {
        "max": x.max(),
        "mean": x.mean(),
        "sd": x.std(ddof=1),
        "abs_mean_update_ratio": abs(x - p).mean() / abs(p).mean(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_half_precision_is_widened_first():
    assert judge("mean_gt", np.full(100, 6e4, np.float16), param=0).actual == 6e4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("grads:* has_nan", "Did you mean 'grad'"),
        ("grad:*", "expected TARGET CONDITION"),
        ("grad:* 22", "unknown condition '22'"),
        ("grad:* has_nan param=1", "takes no parameters"),
        ("grad:* max_gt 1", "expected NAME=VALUE"),
        ("grad:* max_gt param=big", "must be a number"),
        ("grad:* max_gt param=nan", "must be a number"),
        ("grad:* range range_start_inclusive=0", "needs a threshold"),
        ("grad:* range max_min_gt=1 range_start_inclusive=2 range_end_inclusive=1", "is above"),
        ("grad:* all_zero zero_percentage_ge=101", "between 0 and 100"),
    ],
)
def test_bad_watchpoint_is_explained(line, message):
    with pytest.raises(BadWatchpoint, match=message):
        Watchpoint.parse(line.split())


def test_ini_lines_as_people_write_them():
    written = [
        "# all",
        "Grad:a, param:b  has_nan, output:* too_large max_gt = 1, mean_gt=2  # why",
        "input:c 1,",
    ]
    assert [str(from_line(line)) for line in WATCH.clean(written)] == [
        "grad:a,param:b has_nan",
        "output:* too_large",
        "input:c has_inf",
    ]
