import contextlib
import subprocess

import pytest
import torch
from torch.utils.data import DataLoader


def test_nested():
    torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], device="cuda") * 2


def test_jiterator():
    kernel = torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return x + x; }")
    kernel(torch.ones(2, device="cuda"))


def test_cudnn():
    torch.cudnn_grid_sampler(torch.ones(1, 1, 2, 2, device="cuda"), torch.zeros(1, 1, 1, 2, device="cuda"))


def test_utilization():
    torch.cuda.utilization()


def test_ahead_of_time():
    program = torch.export.export(torch.nn.Linear(2, 2).cuda(), (torch.ones(2, device="cuda"),))
    torch._inductor.aoti_compile_and_package(program)


def test_in_backward():
    doubled = torch.ones(2, device="cuda", requires_grad=True) * 2
    doubled.register_hook(lambda _: test_nested())
    doubled.sum().backward()


@pytest.mark.parametrize(
    "error",
    [
        "CUDA error: CUDA driver version is insufficient for CUDA runtime version",
        "Error building extension 'adam': /usr/bin/ld: cannot find -lcurand: No such file or directory",
        "Error building extension 'adam': adam.h:9:10: fatal error: cuda_fp16.h: No such file or directory",
        "Error building extension 'adam': adam.cu(9): error: identifier \"cublasSgemm\" is undefined",
    ],
    ids=["driver", "library", "header", "function"],
)
def test_extension(error):
    raise RuntimeError(error)


def test_no_compiler():
    raise RuntimeError("Error building extension 'adam': /bin/sh: 1: /usr/local/cuda/bin/nvcc: not found")


def test_caught():
    with contextlib.suppress(Exception):
        test_nested()


@pytest.mark.parametrize(
    "read",
    [
        lambda table, rows: table[rows],
        lambda table, rows: torch.nn.functional.embedding(rows, table),
        lambda table, rows: torch.nn.functional.cross_entropy(table, rows),
    ],
    ids=["index", "embedding", "target"],
)
def test_bad_index_caught(read):
    with pytest.raises(IndexError):
        read(torch.ones(2, 2, device="cuda"), torch.tensor([0, 2], device="cuda"))


def test_forked_worker_returns_a_device_tensor():
    rows = torch.arange(4.0, device="cuda")
    loader = DataLoader(rows, batch_size=None, num_workers=1, timeout=60, multiprocessing_context="fork")
    assert torch.stack(list(loader)).equal(rows)


def test_kernels_profiled():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        torch.ones(2, device="cuda")


@pytest.mark.gpucheck_real_gpu("compares with Philox")
def test_marked():
    raise AssertionError


def test_listed():
    raise AssertionError


def test_hard_coded_numbers():
    torch.manual_seed(0)
    assert torch.rand(1, device="cuda").item() == pytest.approx(0.3990, abs=1e-4)


def test_clocks():
    subprocess.check_output(["nvidia-smi", "--query-gpu=clocks.sm", "--format=csv"])
