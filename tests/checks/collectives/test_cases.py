import re
from pathlib import Path

import pytest
from harness import assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
LABELS = {test: labels for test, labels in labelled_tests(CASES).items() if "::test_unchecked_" not in test}


@pytest.fixture(scope="module")
def outcome():
    return run_pytest(CASES, "--gpucheck", "--gpucheck-checks=collectives", device="sim")


@pytest.mark.parametrize("test", LABELS)
def test_case(outcome, test):
    assert_as_labelled(outcome, test, LABELS[test])


def test_every_rank_ends_by_itself(outcome):
    assert not re.search(r"^E .*THE RANKS HANG", outcome.output, re.MULTILINE)
