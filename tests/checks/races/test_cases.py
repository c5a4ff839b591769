"""The labelled programs, on the simulated GPU and on the real-device path."""

import functools
import importlib.util
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import DEVICES, assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
HAS_TRITON = importlib.util.find_spec("triton") is not None
RUNS = [("core", "sim"), ("stack", "sim"), ("graphs", "sim")] + [("triton", "sim")] * HAS_TRITON
if "nullcuda" in DEVICES:  # It cannot capture graphs.
    RUNS += [("core", "nullcuda"), ("stack", "nullcuda-bare"), ("triton", "nullcuda-bare")]


@functools.cache
def outcome_of(folder, device):
    return run_pytest(CASES / folder, "--gpucheck", "--gpucheck-checks=races", device=device)


@pytest.mark.parametrize(
    ("folder", "device", "test", "expected"),
    [
        pytest.param(folder, device, test, expected, id=f"{device}-{test}")
        for folder, device in RUNS
        for test, expected in labelled_tests(CASES / folder).items()
    ],
)
def test_case_is_judged_as_labelled(folder, device, test, expected):
    if "stream_inside" in test and device != "sim" and version("torch").startswith("2.11"):
        pytest.skip("this version of Inductor runs a whole graph on one stream")
    assert_as_labelled(outcome_of(folder, device), test, expected)
