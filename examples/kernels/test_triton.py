"""Run with `pytest --gpucheck`. Both kernels give the right values, and one writes past its output."""

import torch
import triton
import triton.language as tl


@triton.jit
def overrunning_double(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n)
    tl.store(out + offsets, 2 * values)


@triton.jit
def fixed_double(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n)
    tl.store(out + offsets, 2 * values, mask=offsets < n)


def test_bug_last_block_is_stored_whole():
    x = torch.ones(100, device="cuda")
    out = torch.empty_like(x)
    overrunning_double[(2,)](x, out, 100, BLOCK=64)
    assert out.tolist() == [2] * 100


def test_ok_last_block_is_masked():
    x = torch.ones(100, device="cuda")
    out = torch.empty_like(x)
    fixed_double[(2,)](x, out, 100, BLOCK=64)
    assert out.tolist() == [2] * 100
