"""The rules nan and overflow, through pytest."""

import textwrap
from pathlib import Path

import pytest
from harness import assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
LABELLED = labelled_tests(CASES)
NUMERICS = ("--gpucheck", "--gpucheck-checks=numerics")


@pytest.fixture(scope="module")
def outcome():
    return run_pytest(CASES, *NUMERICS, *map(str, CASES.glob("test_*.py")), "failing", device="sim")


@pytest.mark.parametrize("test", LABELLED)
def test_labelled_case(outcome, test):
    assert_as_labelled(outcome, test, LABELLED[test])


def test_a_test_that_finds_nan_is_told_where_it_was_born(outcome):
    report = """
        nan: failing/test_fails_by_itself.py:17 makes NaN in float32 (aten::div in Norm '1.0')

          Made by aten::div in Norm '1.0' at
            failing/test_fails_by_itself.py:17 in forward
              17 | return x / x.sum(-1, keepdim=True)
            failing/test_fails_by_itself.py:27 in test_looks_for_nan_and_finds_it
              27 | output = model(torch.tensor([[1.0, 3.0], [-1.0, -2.0]]))

          The result: float32[2, 2] on cpu, with NaN in 2 of 4 elements, the first at [1, 0]
            input: float32[2, 2] on cpu; 0 there; min 0, max 3, mean 1; 2 zero
            other: float32[2, 1] on cpu; 0 there; min 0, max 4, mean 2; 1 zero

          Why: 0 / 0.
          Fix: Keep the divisor from 0, as in x / y.clamp(min=eps).
        """
    assert textwrap.dedent(report) in outcome.output
    assert ">       assert not output.isnan().any()" in outcome.output


def test_a_birth_in_backward_has_the_forward_line_and_module(outcome):
    [finding] = outcome.findings("test_backward_names_the_module")
    assert finding["source"] == "return x.pow(2).sum(-1).sqrt()"
    assert (finding["details"]["module"], finding["details"]["node"]) == ("Length '1'", "SqrtBackward0")


def test_an_unrelated_failure_does_not_revive_an_inspected_birth(outcome):
    assert outcome.findings("test_fails_for_another_reason") == []


def test_an_input_that_cannot_be_read_is_not_passed_as_clean(outcome):
    assert "cannot be read" in outcome.unchecked("test_opaque_input")[0]
    assert "may still be partly uninitialised" in outcome.unchecked("test_filled_through_a_mask")[0]


def test_a_replay_is_not_passed_as_clean(outcome):
    assert outcome.unchecked("test_replay") == [
        "the operators in a CUDA graph are not screened for NaN and Inf"
    ]


def test_a_triton_kernel_is_not_passed_as_clean_if_it_leaves_nan(outcome):
    if outcome.outcomes["test_unscreened.py::test_kernel[0]"] == "skipped":
        pytest.skip("needs Triton")
    assert [finding["rule"] for finding in outcome.findings("test_kernel[0]")] == ["nan"]
    assert outcome.findings("test_kernel[1]") == outcome.unchecked("test_kernel[1]") == []


def test_a_loop_is_one_finding_with_a_count(outcome):
    assert [finding["count"] for finding in outcome.findings("test_bug_a_thousand_times")] == [1000]


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("test_bug_attention_over_an_empty_sequence", "the mask hides every position"),
        ("test_bug_rms_norm_squares_in_half", "float16, which ends at 65504"),
        ("test_bug_last_minibatch_has_one_sample", "n - 1 is 0"),
        ("test_bug_adam_epsilon_vanishes_in_half", "an eps of 1e-8"),
        ("test_bug_distance_of_a_point_to_itself", "the derivative divides by zero"),
        ("test_bug_where_does_not_guard_the_gradient", "discarded later"),
        ("test_bug_mean_of_an_empty_selection", "a mean over no elements"),
        ("test_bug_entropy_of_a_zero_probability", "0 * Inf"),
    ],
)
def test_likely_cause(outcome, test, cause):
    assert cause in outcome.findings(test)[0]["why"]


@pytest.mark.parametrize(
    "test",
    ["switched_off_by_marker", "ctrl_c_is_not_swallowed", "fused_fast_path_stays_on", "no_tensor_is_kept"],
)
def test_program_is_undisturbed(outcome, test):
    assert outcome.outcomes[f"test_fails_by_itself.py::test_{test}"] == "passed"


def test_native_scan(outcome):
    results = [result for name, result in outcome.outcomes.items() if "test_scan_agrees" in name]
    assert results == ["passed"] * 7


def test_compiled_regions(tmp_path):
    folder, watched, plain = CASES / "compiled", tmp_path / "watched", tmp_path / "plain"
    # With context too, which listens to the setters that Dynamo knows by identity.
    checks = ("--gpucheck", "--gpucheck-checks=numerics,context", "-ogpucheck_watch=output:* has_nan")
    outcome = run_pytest(folder, *checks, device="none", env={"GRAPHS": str(watched)})
    for test, expected in labelled_tests(folder).items():
        assert_as_labelled(outcome, test, expected)
    run_pytest(folder, "-krecorded", env={"GRAPHS": str(plain)})
    assert watched.read_text() == plain.read_text() != "[]"
