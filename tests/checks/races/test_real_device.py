"""What only the real-device path meets: other allocators, and kernels that are launched with no operator."""

import subprocess
import sysconfig
from importlib.metadata import distribution

import pytest
from harness import DEVICES, run_pytest

pytestmark = pytest.mark.skipif("nullcuda" not in DEVICES, reason="needs a CUDA build of torch")

ALLOCATING = """
import pytest, torch

@pytest.fixture(params=["racy", "ordered"])
def wait(request):
    yield lambda side: side.synchronize() if request.param == "ordered" else None
    torch.cuda.synchronize()

@pytest.fixture
def side():
    return torch.cuda.Stream()

def test_fresh_result(side, wait):
    with torch.cuda.stream(side):
        doubled = torch.ones(8, device="cuda") * 2
    wait(side)
    doubled.sum()
    torch.cuda.synchronize()

def test_reuse(side, wait):
    values = torch.ones(8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    wait(side)
    del values
    torch.ones(8, device="cuda")

def test_addresses_come_round_again():
    for _ in range(20):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.ones(8, device="cuda").neg_()

def test_one_stream():
    torch.ones(8, device="cuda").sum()
"""
LAUNCHING = """
import raw_kernels
from pytest_gpucheck import declare_access

class Layer:
    launch = raw_kernels.launch

def launched(side, wait, launch):
    values = torch.ones(8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        launch(values)
    wait(side)
    values.sum()
    torch.cuda.synchronize()

def test_extension(side, wait):
    launched(side, wait, Layer().launch)

def test_declared_extension(side, wait):
    launched(side, wait, lambda values: (raw_kernels.launch(values), declare_access(writes=values)))

def test_cpp_wrapper(side, wait):
    aoti = torch._C._aoti
    take, give = aoti.unsafe_alloc_void_ptrs_from_tensors, aoti.alloc_tensors_by_stealing_from_void_ptrs
    launched(side, wait, lambda values: give(take([values])))

def test_nested_tensor(side, wait):
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        nested.neg_()
    wait(side)
    nested.abs()
    torch.cuda.synchronize()
"""
EXTENSION = """
#include <Python.h>
static PyObject* launch(PyObject* module, PyObject* tensor) { Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"launch", launch, METH_O}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "raw_kernels", NULL, -1, methods};
PyObject* PyInit_raw_kernels(void) { return PyModule_Create(&module); }
"""
ALLOCATOR = """
#include <stddef.h>
int cudaMalloc(void** pointer, size_t size), cudaFree(void* pointer);
void* take(size_t size, int device, void* stream) { void* made; cudaMalloc(&made, size); return made; }
void give(void* pointer, size_t size, int device, void* stream) { cudaFree(pointer); }
"""
PLUG_IN = """
from torch.cuda import memory
memory.change_current_allocator(memory.CUDAPluggableAllocator("./plain.so", "take", "give"))
"""


def run(folder, tests, library, source, *flags, **env):
    (folder / "test_it.py").write_text(tests)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", *flags, "-o", folder / f"{library}.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return run_pytest(folder, "--gpucheck", "--gpucheck-checks=races", device="nullcuda-bare", env=env)


def verdicts(outcome):
    """For each test that is not clean: its rules, or else that it was not checked."""
    unchecked = {entry["nodeid"]: "not checked" for entry in outcome.report["unchecked"]}
    found = unchecked | {finding["nodeid"]: finding["rule"] for finding in outcome.findings()}
    assert {test for test, result in outcome.outcomes.items() if result != "passed"} <= found.keys()
    return {test.partition("::")[2]: verdict for test, verdict in found.items()}


def test_stream_ordered_allocator_and_kernels_without_an_operator(tmp_path):
    libraries = distribution("torch").locate_file("torch/lib")
    flags = f"-I{sysconfig.get_path('include')}", f"-L{libraries}", "-Wl,--no-as-needed", "-ltorch_python"
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert verdicts(run(tmp_path, ALLOCATING + LAUNCHING, "raw_kernels", EXTENSION, *flags, **settings)) == {
        "test_fresh_result[racy]": "stream-race",
        "test_reuse[racy]": "reuse-race",
        "test_extension[racy]": "not checked",
        "test_declared_extension[racy]": "stream-race",
        "test_cpp_wrapper[racy]": "not checked",
        "test_nested_tensor[racy]": "stream-race",
    }


def test_allocator_that_we_cannot_see_leaves_only_one_stream_checked(tmp_path):
    (tmp_path / "conftest.py").write_text(PLUG_IN)
    outcome = run(tmp_path, ALLOCATING, "plain", ALLOCATOR)
    unsure = "fresh_result[ordered]", "reuse[racy]", "reuse[ordered]", "addresses_come_round_again"
    assert verdicts(outcome) == {
        "test_fresh_result[racy]": "stream-race",
        **{f"test_{name}": "not checked" for name in unsure},
    }
    assert all("allocator" in reason for reason in outcome.unchecked())
