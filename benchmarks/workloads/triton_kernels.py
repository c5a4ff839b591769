"""Four Triton kernels on 512 by 512 elements, each with small and large tiles. For benchmarks/kernels.py."""

import functools
import os
import resource

import pytest
import torch
import triton
import triton.language as tl

DEVICE, LAUNCHES, ROUNDS = os.environ["DEVICE"], int(os.environ["LAUNCHES"]), int(os.environ["ROUNDS"])
SIDE = 512


@triton.jit
def elementwise_kernel(x, y, out, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    tl.store(out + offsets, tl.load(x + offsets, inside) * 2 + tl.load(y + offsets, inside), inside)


@triton.jit
def softmax_kernel(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + offsets, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + offsets, weights / tl.sum(weights, 0), inside)


@triton.jit
def column_dot_kernel(x, y, out, rows, width, BLOCK: tl.constexpr):
    columns, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    inside = columns < width
    for row in range(rows):
        total += tl.load(x + row * width + columns, inside) * tl.load(y + row * width + columns, inside)
    tl.store(out + columns, total, inside)


@triton.jit
def product_kernel(x, y, out, size, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inner, total = tl.arange(0, 32), tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, size, 32):
        left = tl.load(x + rows * size + start + inner[None, :])
        total = tl.dot(left, tl.load(y + (start + inner[:, None]) * size + columns), total)
    tl.store(out + rows * size + columns, total.to(tl.float16))


def elementwise(x, y, tile):
    elementwise_kernel[(x.numel() // tile,)](x, y, out := torch.empty_like(x), x.numel(), tile)
    return out, lambda: x * 2 + y


def row_reduction(x, y, tile):
    x = x.view(-1, tile)
    softmax_kernel[(len(x),)](x, out := torch.empty_like(x), tile, tile)
    return out, lambda: x.softmax(1)


def loop(x, y, tile):
    x, y = x.view(-1, 1024), y.view(-1, 1024)
    column_dot_kernel[(1024 // tile,)](x, y, out := x.new_empty(1024), len(x), 1024, tile)
    return out, lambda: (x * y).sum(0)


def half_product(x, y, tile):
    product_kernel[(SIDE // tile, SIDE // tile)](x, y, out := torch.empty_like(x), SIDE, tile)
    return out, lambda: (x.float() @ y.float()).half()


TILES = {elementwise: (1024, 16384), row_reduction: (512, 8192), loop: (128, 1024), half_product: (64, 128)}


@functools.cache
def inputs(dtype):
    return [torch.randn(SIDE, SIDE).to(DEVICE, dtype) for _ in range(2)]


@pytest.mark.parametrize("turn", range(ROUNDS + 1))
@pytest.mark.parametrize(("run", "tile"), [(run, tile) for run, tiles in TILES.items() for tile in tiles])
def test_launches(run, tile, turn):
    """The first turn compiles the kernel, and compares its result with torch's."""
    x, y = inputs(torch.half if run is half_product else torch.float32)
    for _ in range(LAUNCHES if turn else 1):
        result, expected = run(x, y, tile)
    if not turn:
        torch.testing.assert_close(result, expected(), rtol=2e-3, atol=2e-3)


@triton.jit
def negate_kernel(x, stride, BLOCK: tl.constexpr):
    pointers = x + (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * stride
    tl.store(pointers, -tl.load(pointers))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def test_shadow(record_property):
    """In place, so every byte has a history. A stride that is not 1 keeps each access to one element."""
    dtype, stride = getattr(torch, os.environ["DTYPE"]), int(os.environ["STRIDE"])
    x = torch.ones(64 << 20, dtype=torch.int8, device=DEVICE).view(dtype)
    negate_kernel[(1,)](x, stride, 1024)
    before, count = peak_bytes(), x.numel() // stride
    negate_kernel[(count // 1024,)](x, stride, 1024)
    record_property("ratio", (peak_bytes() - before) / (count * x.element_size()))
