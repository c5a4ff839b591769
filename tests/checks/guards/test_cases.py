"""The labelled programs, run under the plugin."""

from importlib.metadata import version
from pathlib import Path

import pytest
from harness import assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).parent / "cases"
LABELS = labelled_tests(CASES)
TORCH = tuple(map(int, version("torch").split(".")[:2]))
FIXED_IN = {"test_guards_real.py::test_bug_round_to_tens": (2, 16)}


@pytest.fixture(scope="module")
def outcome():
    return run_pytest(CASES, "--gpucheck", "--gpucheck-checks=guards", "--show-capture=no")


@pytest.mark.parametrize("test", LABELS)
def test_case(outcome, test):
    if FIXED_IN.get(test, (99,)) <= TORCH:
        assert (outcome.findings(test), outcome.unchecked(test)) == ([], [])
    else:
        assert_as_labelled(outcome, test, LABELS[test])


@pytest.mark.parametrize(
    ("test", "smallest"),
    [
        ("test_bug_ceil_div_of_floor_div", {"x.size(0)": 17}),
        ("test_bug_float_factors_regrouped", {"x.size(0)": 10}),
        ("test_bug_negation_printed_as_bitwise_not", {"x.size(0)": 5, "x.size(1)": 3}),
        ("test_bug_two_sizes_together", {"x.size(0)": 2, "y.size(0)": 3}),
        ("test_bug_far_from_any_traced_size", {"x.size(0)": 2_000_007}),
        ("test_bug_in_strict_export", {"x.size(0)": 49}),
        ("test_bug_branch_on_the_batch", {"x.size(0)": 1001}),
        ("test_bug_one_size_in_two_billion", {"x.size(0)": 777_777}),
        ("test_bug_first_call_is_static", {"x.size(0)": 3}),
    ],
)
def test_counterexample_is_the_smallest(outcome, test, smallest):
    (finding,) = outcome.findings(f"::{test}")
    assert finding["details"]["counterexample"] == smallest


def test_report_of_an_unsound_guard(outcome):
    assert (
        """\
unsound-guard: test_guards_real.py:16 decides differently at x.size(0) = 17, yet the guards let the compiled code run

  Decided while tracing at x.size(0) = 30: -(x.size(0) // 2 // -4) > 2 is True. At x.size(0) = 17 it is False.
    test_guards_real.py:16 in needs_many_tiles
      16 | if tiles > 2:  # expect: unsound-guard
    test_guards_real.py:33 in fn
      33 | y = x.cumsum(0) if needs_many_tiles(n) else x.flip(0)

  The first step that went wrong: torch simplified x.size(0) // 2 // -4, which is -2 there, to x.size(0) // -8, which is -3.
    test_guards_real.py:15 in needs_many_tiles
      15 | tiles = -(pooled // -4)

  The first guard that went wrong: -1 * (x.size(0) // -8) > 2.
  The guards that are enforced, and pass:
    (x.size(0) % 7) != 0
    (-1)*(x.size(0) // (-8)) > 2
    12 <= x.size(0) and x.size(0) <= 1000

  Why: torch's simplification does not follow Python's arithmetic, so the graph is reused where it does not apply, with no error.
  Fix: divide by a positive integer, such as (a + b - 1) // b for -(a // -b);
       or compile for each size: torch._dynamo.mark_static(x, 0).
"""  # noqa: E501
        in outcome.output
    )


def test_size_from_data_is_traced_to_its_line(outcome):
    (finding,) = outcome.findings("test_bug_unbacked_float_modulo_one")
    (origin,) = (part for part in finding["evidence"] if "comes from data" in part["title"])
    assert origin["stack"][0]["source"] == "k = lengths.max().item()"
