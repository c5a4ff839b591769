"""After a sticky error or an unfinished capture, one test is named, and later CUDA tests skip."""

from pathlib import Path

from harness import run_pytest

CASES = Path(__file__).with_name("cases")


def results(outcome):
    return {name.partition("::test_")[2]: result for name, result in outcome.outcomes.items()}


def test_sticky_error():
    outcome = run_pytest(CASES / "sticky", "--gpucheck", "-rs", device="sim")
    assert [(f["rule"], f["nodeid"]) for f in outcome.findings()] == [
        ("sticky-error", "test_sticky.py::test_culprit")
    ]
    assert results(outcome) == {
        "before": "passed",
        "culprit": "failed",
        "cuda_later": "skipped",
        "cuda_in_a_fixture_later": "skipped",
        "cuda_later_that_xfails": "skipped",
        "cpu_later": "passed",
        "cpu_later_that_fails": "failed",
    }
    reason = "left the CUDA context unusable (CUDA error: device-side assert triggered)"
    assert outcome.unchecked("test_cuda_later") == [f"test_sticky.py::test_culprit {reason}"]
    assert "2 failed, 2 passed, 3 skipped in" in outcome.output


def test_unfinished_capture():
    outcome = run_pytest(CASES / "capture", "--gpucheck", "-rs", device="sim")
    assert [(f["rule"], f["source"]) for f in outcome.findings()] == [
        ("capture-leak", "graph.capture_begin()")
    ]
    assert results(outcome) == {
        "finished_capture": "passed",
        "capture_that_an_error_ends": "passed",
        "unseen_capture": "passed",
        "culprit": "failed",
        "cuda_later": "skipped",
        "cpu_later": "passed",
    }
    assert "a graph capture is open whose start was not seen" in outcome.unchecked("test_unseen_capture")
    assert "test_capture.py::test_culprit left a CUDA graph capture unfinished" in outcome.output
