"""When races are looked for, and what happens when they cannot be."""

import shutil
from pathlib import Path

import pytest
from harness import DEVICES, run_pytest

RACES = ("--gpucheck", "--gpucheck-checks=races")
needs_nullcuda = pytest.mark.skipif("nullcuda" not in DEVICES, reason="needs a CUDA build of torch")

MARKED = """
import pytest, torch

def race():
    if torch.cuda.is_available():
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            x.add_(1)  # gpucheck: ignore[stream-race]

@pytest.mark.no_race
def test_marked():
    race()

def test_unmarked():
    race()
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments, **options):
        (tmp_path / "test_it.py").write_text(source)
        return run_pytest(tmp_path, *arguments, **options)

    return run


def test_off_imports_no_torch(run):
    outcome = run(
        "import sys\ndef test_it(): assert not {'torch', 'z3'} & set(sys.modules)", "-Werror", "-pno:asyncio"
    )
    assert outcome.exit_code == 0
    assert "= gpucheck =" not in outcome.output


def test_marker_alone_without_a_gpu_is_not_checked(run):
    outcome = run(MARKED, env={"CUDA_VISIBLE_DEVICES": ""})
    assert outcome.exit_code == 0
    assert [entry["nodeid"] for entry in outcome.report["unchecked"]] == ["test_it.py::test_marked"]


@needs_nullcuda
def test_marker_alone_checks_on_a_real_gpu(run):
    outcome = run(MARKED, device="nullcuda")
    assert outcome.outcomes == {"test_it.py::test_marked": "failed", "test_it.py::test_unmarked": "passed"}


def test_marker_overrides_a_suppression_and_can_be_the_only_way_in(run):
    outcome = run(MARKED, *RACES, "-ogpucheck_races_marked_only=true", device="sim")
    assert outcome.outcomes == {"test_it.py::test_marked": "failed", "test_it.py::test_unmarked": "passed"}
    assert outcome.report["silenced"] == []


def test_missing_compiler_gets_one_message(run, tmp_path):
    outcome = run(
        MARKED, *RACES, device="sim", env={"CXX": "no-such-c++", "GPUCHECK_CACHE": str(tmp_path / "cache")}
    )
    assert outcome.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "CXX names 'no-such-c++', which was not found" in outcome.output
    assert "Traceback" not in outcome.output


@needs_nullcuda
def test_pytorchs_sanitizer_is_refused(run):
    outcome = run(MARKED, *RACES, device="nullcuda-bare", env={"TORCH_CUDA_SANITIZER": "1"})
    assert outcome.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "PyTorch's CUDA sanitizer is on" in outcome.output


ROUGH = """
import gc, os, threading
import numpy, pytest, torch
from pytest_gpucheck.checks.races.detector import Detector

def two_streams(count, x):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    for _ in range(count):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            x.copy_(x + 1)
        main.wait_stream(side)
    return side

def test_race_after_many_batches():
    x = torch.zeros(4, device="cuda")
    with torch.cuda.stream(two_streams(8000, x)):
        x.add_(1)
    x.sum()

def test_second_stream_appears_late():
    x = torch.zeros(4, device="cuda")
    y = x + 1
    for _ in range(30000):
        x + 1
    with torch.cuda.stream(torch.cuda.Stream()):
        y.sum()

def test_threads_and_the_garbage_collector():
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            cycle = [torch.zeros(4, device="cuda")]
            cycle.append(cycle)
            two_streams(1500, cycle[0])
        gc.collect(0)
    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]

def test_fork():
    two_streams(10, torch.zeros(4, device="cuda"))
    if not (child := os.fork()):
        os._exit(int(torch.ones(3).sum()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3

def test_our_fault(monkeypatch, request):
    monkeypatch.setattr(Detector, "_footprint", None)  # Native code calls back to it.
    values = torch.zeros(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        values.neg()

def test_after_our_fault():
    two_streams(10, torch.zeros(4, device="cuda"))

def test_numpy_setting():
    assert type(torch.ones(1, pin_memory=True).numpy()) is numpy.ndarray
"""
PRETEND_TORCH_IS_NEW = "from pytest_gpucheck.instrument import versions\nversions.NEWEST_TESTED = (2, 0)"


@pytest.mark.parametrize("device", DEVICES)
def test_rough_use(run, tmp_path, device):
    (tmp_path / "conftest.py").write_text(PRETEND_TORCH_IS_NEW)  # So that the self-test runs too.
    outcome = run(
        ROUGH, *RACES, "-ogpucheck_races_numpy=false", device=device.replace("nullcuda", "nullcuda-bare")
    )
    failed = {name.partition("::")[2] for name, result in outcome.outcomes.items() if result != "passed"}
    assert failed == {"test_race_after_many_batches", "test_second_stream_appears_late"}
    assert [(f["line"], f["related"]["line"]) for f in outcome.findings()] == [(19, 18), (27, 23)]
    (unchecked,) = outcome.report["unchecked"]
    assert unchecked["nodeid"] == "test_it.py::test_our_fault"
    assert unchecked["reason"].startswith("a fault in gpucheck's races check, not in the test: TypeError")
    assert "(untested)" in outcome.output


def test_new_torch_that_hides_events_passes_nothing_as_clean(run, tmp_path):
    blind = "\nimport torch\ntorch.cuda.Stream.synchronize = lambda stream: None"
    (tmp_path / "conftest.py").write_text(PRETEND_TORCH_IS_NEW + blind)
    outcome = run("import torch\ndef test_it(): torch.ones(1, device='cuda')", *RACES, device="sim")
    assert "the tap does not see waits" in outcome.unchecked("test_it")[0]


def test_example_and_its_fixed_twin(tmp_path):
    shutil.copytree(Path(__file__).parents[3] / "examples" / "prefetch", tmp_path, dirs_exist_ok=True)
    outcome = run_pytest(tmp_path, "--gpucheck", "--gpucheck-strict", device="sim")
    assert list(outcome.outcomes.values()) == ["passed", "failed"]
    (finding,) = outcome.findings()
    assert finding["fix"].partition("add ")[2] in (tmp_path / "test_fixed.py").read_text()
