"""--gpucheck-gpu-tests-only."""

import json
import subprocess
import sys

TESTS = """\
import pytest, torch

def test_gpu():
    torch.ones(1, device="cuda")

def test_cpu():
    torch.ones(1)

def test_stops_before_the_gpu():
    pytest.skip("not today")
"""


def test_it_leaves_out_only_what_is_known_not_to_use_the_gpu(tmp_path):
    def run():
        options = ["--gpucheck-gpu-tests-only", "--gpucheck-device=sim", "--gpucheck-checks=races"]
        command = [sys.executable, "-m", "pytest", *options, "--gpucheck-json=report.json"]
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        return output, json.loads((tmp_path / "report.json").read_text())

    site = {"path": "test_it.py", "function": "test_cpu", "source": "torch.ones(1)"}
    entry = {"rule": "stream-race", **site, "count": 1, "tests": ["test_it.py::test_cpu"]}
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "test_edited.py").write_text("def test_old(): pass\n")
    assert "3 passed, 1 skipped" in run()[0]

    (tmp_path / "gpucheck-baseline.json").write_text(json.dumps({"version": 1, "entries": [entry]}))
    (tmp_path / "test_edited.py").write_text("def test_old(): pass\ndef test_new(): pass\n")
    output, report = run()
    assert "3 passed, 1 skipped, 1 deselected" in output
    assert report["checked"] == [
        "test_edited.py::test_new",
        "test_edited.py::test_old",
        "test_it.py::test_gpu",
    ]
    assert report["fixed"] == {} and report["unchecked"] == []
