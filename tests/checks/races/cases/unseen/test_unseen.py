"""Memory that goes to code which gpucheck cannot see. A reason names both marked lines. Model-labelled."""

import ctypes

import numpy as np
import torch

from pytest_gpucheck import declare_access


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def launch(*addresses):
    """Stands for a kernel that is launched through ctypes."""


def address_of(tensor):
    return tensor.data_ptr()


def test_doubt_result_of_a_raw_kernel():
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(forked()):
        launch(ctypes.c_void_p(x.data_ptr()))  # earlier
    x.sum()  # later
    torch.cuda.synchronize()


def test_doubt_input_of_a_raw_kernel():
    with torch.cuda.stream(forked()):
        x = torch.ones(4, device="cuda")  # earlier
    addresses = []
    addresses.append(x.untyped_storage().data_ptr() + 4)  # later
    launch(*addresses)
    torch.cuda.synchronize()


def test_doubt_input_of_a_raw_kernel_is_freed():
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(forked()):
        launch(x.data_ptr())  # earlier
    del x  # later
    torch.ones(4, device="cuda")
    torch.cuda.synchronize()


def test_ok_raw_kernel_between_waits():
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(side := forked()):
        launch(x.data_ptr())
    torch.cuda.current_stream().wait_stream(side)
    x.sum()


def test_ok_declared_before_or_after_the_launch():
    x, y = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
    side = forked()
    x.sum()
    with torch.cuda.stream(side):
        declare_access(reads=y)
        launch(x.data_ptr(), y.data_ptr())
        declare_access(reads=x)
    x + y
    torch.cuda.synchronize()


@torch.library.custom_op("gpucheck_cases::raw", mutates_args=())
def raw(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    launch(x.data_ptr(), result.data_ptr())
    return result


def test_ok_raw_kernel_inside_an_operator():
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(forked()):
        raw(x)
    x.sum()
    torch.cuda.synchronize()


def test_ok_addresses_are_only_inspected():
    with torch.cuda.stream(forked()):
        x = torch.ones(4, device="cuda")
    before, seen = x.data_ptr(), {}
    seen[x.data_ptr()] = "x"
    addresses = [address_of(row) for row in x]
    assert len(set(addresses)) == 4 and before % 16 == 0 and x[1:].data_ptr() - before == 4
    print(f"{x.data_ptr():#x}")
    torch.cuda.synchronize()


def test_blind_array_of_another_library_is_used_later():
    x = torch.ones(4, device="cuda")
    launch(x.__cuda_array_interface__)
    with torch.cuda.stream(forked()):
        x.sum()
    torch.cuda.synchronize()


def test_ok_array_of_another_library_on_one_stream():
    x = torch.ones(4, device="cuda")
    launch(x.__dlpack__())
    x.sum()


def fused():
    """Python can make the label that TorchScript gives its kernels only while a profiler runs."""
    with torch.autograd.profiler_legacy.profile(), torch._C._profiler._RecordFunctionFast("fused_add_mul"):
        return torch.empty(4, device="cuda")


def test_blind_fused_kernel():
    with torch.cuda.stream(forked()):
        x = fused()
    x.sum()
    torch.cuda.synchronize()


def test_ok_fused_kernel_on_one_stream():
    fused().sum()


def test_doubt_array_is_converted():
    array = torch.ones(4, device="cuda").to("cpu", non_blocking=True).numpy()  # earlier
    np.array(array)  # later
    torch.cuda.synchronize()


def test_doubt_array_is_assigned():
    array = torch.ones(4, device="cuda").to("cpu", non_blocking=True).numpy()  # earlier
    np.zeros(2)[:] = array[2:]  # later
    torch.cuda.synchronize()


def test_doubt_pinned_memory_is_read_by_its_address():
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)  # earlier
    ctypes.string_at(host.data_ptr(), 4)  # later
    torch.cuda.synchronize()
