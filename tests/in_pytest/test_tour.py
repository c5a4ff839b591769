"""The demo's tour shows every check at work."""

from pathlib import Path

import pytest
from harness import run_pytest

from pytest_gpucheck.engine import registry


def test_each_check_finds_its_bug_and_no_other():
    pytest.importorskip("triton")
    run = run_pytest(Path(__file__).parents[2] / "examples" / "tour", "--gpucheck", device="sim")
    found = {(f["check"], f["nodeid"].rpartition("::")[2].removeprefix("test_")) for f in run.findings()}
    assert found == {(check.name, check.name) for check in registry.check_classes()}
