"""Races in other processes, and in kernels of the user's."""

import pytest
import torch
import torch.distributed as dist


def reduce_without_waiting(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        dist.all_reduce(x)
    total = x.sum()
    torch.cuda.synchronize()
    dist.destroy_process_group()
    assert total.item() == 8


def test_fails_in_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.get_context("forkserver").set_forkserver_preload(["torch", "pytest"])
    arguments = (tmp_path / "store",)
    torch.multiprocessing.start_processes(reduce_without_waiting, arguments, 2, start_method="forkserver")


def test_fails_on_a_triton_kernel():
    global tl
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def increment(x):
        tl.store(x + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + 1)

    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        increment[(1,)](x)
    early = x.tolist()
    torch.cuda.synchronize()
    assert x.tolist() == [1] * 4
    assert early == [1] * 4
