"""The labelled programs, on the simulated GPU and on the real-device path."""

import functools
import importlib.util
from pathlib import Path

import pytest
from harness import DEVICES, assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
HAS_TRITON = importlib.util.find_spec("triton") is not None
# nullcuda cannot capture graphs.
RUNS = [("core", device) for device in DEVICES] + [("graphs", "sim")]
RUNS += [(folder, device) for folder in ("compiled", "triton") for device in DEVICES if HAS_TRITON or folder != "triton"]


@functools.cache
def outcome_of(folder, device):
    # The mode that fills in nullcuda's values switches compilation off.
    blocked = ["-pno:nullcuda_values"] if (folder, device) == ("compiled", "nullcuda") else []
    return run_pytest(CASES / folder, "--gpucheck", "--gpucheck-checks=races", *blocked, device=device)


@pytest.mark.parametrize(
    ("folder", "device", "test", "expected"),
    [
        pytest.param(
            folder, device, test, expected, id=f"{device}-{test}", marks=pytest.mark.xdist_group(f"{folder}-{device}")
        )
        for folder, device in RUNS
        for test, expected in labelled_tests(CASES / folder).items()
    ],
)
def test_case_is_judged_as_labelled(folder, device, test, expected):
    assert_as_labelled(outcome_of(folder, device), test, expected)
