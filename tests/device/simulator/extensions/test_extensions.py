"""CUDA extensions run on the simulator as on a GPU, and what cannot run is named."""

import shutil
from pathlib import Path

import pytest
from harness import assert_as_labelled, labelled_tests, run_pytest

from pytest_gpucheck.device import toolkit

CASES = Path(__file__).with_name("cases")
LABELLED = {test: labels for test, labels in labelled_tests(CASES).items() if "::test_gap_" not in test}

pytestmark = pytest.mark.skipif(not (toolkit.find() and shutil.which("ninja")), reason="needs nvcc and ninja")


@pytest.fixture(scope="module")
def outcome():
    """With the kernels check off, which running an extension does not need."""
    return run_pytest(CASES, "--gpucheck", "--gpucheck-checks=-kernels,-launches", device="sim")


@pytest.mark.parametrize("test", LABELLED)
def test_case(outcome, test):
    assert_as_labelled(outcome, test, LABELLED[test])


@pytest.mark.parametrize(
    ("test", "result", "reason"),
    [
        ("cpu_kernel_stands_in", "passed", "bridged::host_only, since its library was built without one"),
        ("managed_memory", "passed", "managed memory"),
        ("function_of_cudart", "skipped", "cudaCreateTextureObject in a CUDA extension"),
        ("function_of_torch", "skipped", "at::cuda::getCurrentCUDABlasHandle in a CUDA extension"),
        ("machine_code_alone", "passed", "libtiny.so, which holds no PTX for this GPU. Build it with"),
        ("static_cudart", "passed", "-DCMAKE_CUDA_RUNTIME_LIBRARY=Shared"),
    ],
)
def test_what_cannot_run_is_named(outcome, test, result, reason):
    assert outcome.outcomes[f"test_bridged.py::test_gap_{test}"] == result
    assert {reason in given for given in outcome.unchecked(f"test_gap_{test}")} == {True}
