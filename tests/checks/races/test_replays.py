"""What orders a replay, on the real-device path. `test_cases.py` runs the same programs on the simulator."""

from pathlib import Path

import pytest
from harness import DEVICES, assert_as_labelled, labelled_tests, run_pytest

CASES, FILE = Path(__file__).with_name("cases") / "graphs", "test_replay_order_two_devices.py"
LABELS = {test: labels for test, labels in labelled_tests(CASES).items() if test.startswith(FILE)}

pytestmark = pytest.mark.skipif("nullcuda" not in DEVICES, reason="needs torch's CUDA build")


@pytest.fixture(scope="module")
def outcome():
    return run_pytest(CASES, "--gpucheck", FILE, device="nullcuda-bare")


@pytest.mark.parametrize("test", LABELS)
def test_case_is_judged_as_labelled(outcome, test):
    assert_as_labelled(outcome, test, LABELS[test])
