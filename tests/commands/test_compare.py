"""`gpucheck compare`, with nullcuda as the GPU. Its kernels compute nothing, so values differ there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import HAS_CUDA_BUILD, NULLCUDA

from pytest_gpucheck.commands.compare import runs
from pytest_gpucheck.commands.compare.runs import Verdict

RACE = ["stream-race at line 3"]


def compare(folder, *arguments, launcher=(), **env):
    command = [*launcher, sys.executable, "-m", "pytest_gpucheck", "compare", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=1800
    )


@pytest.mark.skipif(not HAS_CUDA_BUILD, reason="needs torch's CUDA build")
def test_differences_are_printed_and_written(tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('the project takes no part')")
    chosen = "test_stream_order or test_refused_beside_its_twin or test_writes_reach_the_parts"
    done = compare(tmp_path, "-k", chosen, launcher=("bash", NULLCUDA))
    report = json.loads((tmp_path / "gpucheck-comparison.json").read_text())
    different = {entry["program"]: entry for entry in report["different"]}
    values = "operators/test_sparse.py::test_writes_reach_the_parts"
    assert done.returncode == 1 and f"{values}\n  GPU:       failed; " in done.stdout
    assert different[values]["simulator"]["outcome"] == "passed"
    assert not [name for name in different if "test_refusals" in name or "::test_bug_" in name]
    assert any("::test_bug_" in name for name in report["same"])
    assert (report["machine"]["gpu"], report["machine"]["nearest_card"]) == ("nullcuda", "A100")


def test_without_a_gpu(tmp_path):
    done = compare(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "compare needs a real GPU" in done.stderr and not list(tmp_path.iterdir())


def test_another_file_is_never_replaced(tmp_path):
    (kept := tmp_path / "baseline.json").write_text('{"version": 1}')
    done = compare(tmp_path, "--output", kept)
    assert done.returncode == 2 and "is not an earlier comparison" in done.stderr
    assert kept.read_text() == '{"version": 1}'


def test_every_link_leads_to_programs():
    folders = list(Path(runs.__file__).with_name("programs").iterdir())
    assert folders and all(list(folder.glob("test_*.py")) for folder in folders)


@pytest.mark.parametrize(
    ("on_gpu", "on_simulator", "group"),
    [
        (Verdict("failed", "at 0x10", RACE), Verdict("failed", "at 0x20", RACE), "same"),
        (Verdict("failed", "an assertion"), Verdict("failed", "", RACE), "different"),
        (runs.NOT_RUN, Verdict("passed"), "different"),
        (Verdict("passed", unchecked=["indices"]), Verdict("failed", "", RACE), "not compared"),
        (Verdict("skipped"), Verdict("skipped"), "not compared"),
    ],
)
def test_what_counts_as_a_difference(on_gpu, on_simulator, group):
    assert runs.compared(on_gpu, on_simulator) == group
