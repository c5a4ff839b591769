"""numerics on the device, where it reads values back without the other checks noticing."""

import shutil
from pathlib import Path

import pytest
from harness import DEVICES, assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases") / "together"
KERNEL = "__global__ void fill() {}\nvoid launch(cudaStream_t stream) { fill<<<1, 1, 0, stream>>>(); }\n"
UNSOUND_GUARD = """
import torch
from torch.utils._sympy.functions import FloorDiv

def test_guard_loses_its_parentheses(monkeypatch):
    monkeypatch.setattr(FloorDiv, "precedence", 1000)
    branch = lambda x: x.abs() if 3 * (x.size(0) // 4) > 13 else x.neg()
    torch.compile(branch, backend="eager", dynamic=True)(torch.ones(22))
"""


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    shutil.copy(CASES / "test_on_the_device.py", folder)
    (folder / "test_unsound.py").write_text(UNSOUND_GUARD)
    (folder / "kernel.cu").write_text(KERNEL)
    return folder


@pytest.fixture(scope="module")
def together(project, device):
    return run_pytest(project, "--gpucheck", "--gpucheck-checks=all", device=device)


@pytest.mark.parametrize(("test", "expected"), labelled_tests(CASES).items())
def test_labelled_case_with_all_checks(together, test, expected):
    assert_as_labelled(together, test, expected)


@pytest.mark.parametrize("check", ["races", "numerics", "context", "launches", "guards"])
def test_a_check_alone_finds_what_it_finds_in_company(together, project, device, check):
    if check == "guards" and device == "nullcuda":
        pytest.skip("nullcuda_values is a dispatch mode, which switches torch.compile off")
    compiles = () if check == "guards" else ("--ignore=test_unsound.py",)  # Compiling takes seconds.
    alone = run_pytest(project, "--gpucheck", f"--gpucheck-checks={check}", *compiles, device=device)

    def of_check(outcome):
        return [(f["nodeid"], f["line"], f["message"]) for f in outcome.findings() if f["check"] == check]

    assert of_check(alone) == of_check(together) != []
