"""The labelled programs, on the simulated GPU and on the real-device path."""

import functools
import importlib.util
import re
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import (
    DEVICES,
    assert_as_labelled,
    earlier_lines,
    labelled_tests,
    run_pytest,
)

CASES = Path(__file__).with_name("cases")
HAS_TRITON = importlib.util.find_spec("triton") is not None
RUNS = [("core", "sim"), ("stack", "sim"), ("graphs", "sim"), ("indexed", "sim")]
RUNS += [("triton", "sim")] * HAS_TRITON
if "nullcuda" in DEVICES:
    RUNS += [("core", "nullcuda"), ("stack", "nullcuda-bare"), ("triton", "nullcuda-bare")]


needs_nullcuda = pytest.mark.skipif("nullcuda" not in DEVICES, reason="needs a CUDA build of torch")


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


def named_lines(reason):
    return {int(line) for line in re.findall(r"\.py:(\d+)", reason)}


@needs_nullcuda
@pytest.mark.parametrize(("test", "expected"), labelled_tests(CASES / "indexed").items())
def test_indices_on_a_real_gpu_give_the_race_or_its_lines_and_no_false_alarm(test, expected):
    outcome, earlier = outcome_of("indexed", "nullcuda"), set().union(*earlier_lines(CASES / "indexed", test))
    found = {(finding["rule"], finding["line"]) for finding in outcome.findings(test)}
    assert found <= expected
    for _, line in expected - found:
        assert any(line in lines and lines & earlier for lines in map(named_lines, outcome.unchecked(test)))


@pytest.mark.parametrize("device", [device.replace("nullcuda", "nullcuda-bare") for device in DEVICES])
@pytest.mark.parametrize("test", labelled_tests(CASES / "unseen"))
def test_what_we_cannot_see_is_not_checked_if_it_may_race(test, device):
    outcome, (lines, _) = outcome_of("unseen", device), earlier_lines(CASES / "unseen", test)
    if "::test_ok_" in test:
        assert_as_labelled(outcome, test, set())
        return
    (reason,) = outcome.unchecked(test)
    source = (CASES / "unseen" / test.partition("::")[0]).read_text().splitlines()
    later = {line for line in named_lines(reason) if "# later" in source[line - 1]}
    assert named_lines(reason) == lines | later and len(later) == len(lines)
    assert "we cannot see" in reason and not outcome.findings(test)
