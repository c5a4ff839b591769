"""An extension on the simulator. The tests named `test_gap_*` must count as not checked. Model-labelled."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from pytest_gpucheck.device import simulator

CSRC = Path(__file__).with_name("csrc")


@pytest.fixture(scope="session")
def ops():
    sources = [str(CSRC / "operators.cpp"), str(CSRC / "kernels.cu")]
    flags = ["-gencode", "arch=compute_75,code=sm_75"]  # Machine code alone, which the simulator overrides.
    cpp_extension.load("bridged", sources, extra_cuda_cflags=flags, is_python_module=False)
    return torch.ops.bridged


def ramp():
    return torch.arange(1.0, 5, device="cuda")  # earlier


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("symbols", [3, 6, 9, 12]),
        ("memory", [1, 2, 3, 4]),
        ("queries", [1, 2, 3, 4]),
        ("configurations", [1, 1, 1, 1]),
        ("cooperative", [4, 3, 2, 1]),
        ("blocking_stream", [2, 4, 6, 8]),
        ("joined_stream", [2, 4, 6, 8]),
    ],
)
def test_ok_runtime(ops, name, values):
    x = ramp()
    assert getattr(ops, name)(x) == 0
    assert x.tolist() == values


def test_bug_own_stream_is_never_joined(ops):
    x = ramp()
    ops.abandoned_stream(x)  # earlier
    x.sum()  # expect: stream-race


def test_bug_current_stream_is_ignored(ops):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = ramp()
        ops.twice_(x, False)  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_current_stream_and_device(ops):
    with torch.cuda.stream(torch.cuda.Stream(1)):
        x = ramp()
        with torch.cuda.device(0):
            ops.twice_(x, True)
        assert x.tolist() == [2, 4, 6, 8]


def test_ok_cuda_kernel_runs_and_not_the_cpus(ops):
    assert ops.doubled(ramp()).tolist() == [2, 4, 6, 8]


def test_ok_launch_and_copies_in_a_graph(ops):
    x, graph = ramp(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.twice_(x, True)
        out = ops.doubled(x)
    assert x.tolist() == [1, 2, 3, 4]
    graph.replay()
    graph.replay()
    assert out.tolist() == [8, 16, 24, 32]


def test_ok_properties_and_generator(ops):
    torch.cuda.manual_seed(7)
    assert ops.facts() == [108, 32, 7]
    assert torch.cuda.default_generators[0].get_offset() == 8


def test_ok_launch_check_raises(ops):
    with pytest.raises(torch.AcceleratorError, match="invalid configuration argument"):
        ops.twice_(torch.empty(0, device="cuda"), True)


def test_ok_assert_breaks_the_device(ops):
    ops.insist(ramp())
    try:
        with pytest.raises(torch.AcceleratorError, match="device-side assert triggered"):
            torch.cuda.synchronize()
    finally:
        simulator.set_sticky_error(None)


def test_gap_cpu_kernel_stands_in(ops):
    assert ops.host_only(ramp()).tolist() == [-1, -2, -3, -4]


def test_gap_managed_memory(ops):
    assert ops.managed(ramp()) == 0


def test_gap_function_of_cudart(ops):
    ops.texture(ramp())


def test_gap_function_of_torch(ops):
    ops.blas()


def prebuilt(folder, *flags):
    """As a package's own build makes it, with no help from the simulator."""
    home = Path(cpp_extension.CUDA_HOME)
    command = [home / "bin" / "nvcc", "-shared", "-Xcompiler=-fPIC", CSRC / "tiny.cu", f"-L{home}/lib"]
    subprocess.run([*command, *flags, "-o", folder / "libtiny.so"], check=True)
    return folder / "libtiny.so"


SHARED = ("--cudart=none", "-Xlinker=-soname=libtiny.so")


def set_one(library):
    x = torch.zeros(1, device="cuda")
    return ctypes.CDLL(os.fspath(library)).set(ctypes.c_void_p(x.data_ptr())), x.item()


def test_ok_kernels_in_a_library_that_another_needs(tmp_path):
    prebuilt(tmp_path, *SHARED, "-arch=sm_80", "--compress-mode=speed", "-Xfatbin=-compress-all")
    link = ["c++", "-shared", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-L.", "-ltiny", "-o", "libfront.so"]
    subprocess.run(link, cwd=tmp_path, check=True)
    assert set_one(tmp_path / "libfront.so") == (0, 5)


def test_gap_machine_code_alone(tmp_path):
    assert set_one(prebuilt(tmp_path, *SHARED, "-gencode=arch=compute_80,code=sm_80")) == (801, 0)


def test_gap_static_cudart(tmp_path):
    """Last, since no later test can count as checked."""
    error, value = set_one(prebuilt(tmp_path, "--cudart=static", "-arch=sm_80"))
    assert error and value == 0
