"""Four Triton kernels on 512 by 512 elements, each with small and large tiles. For benchmarks/kernels.py."""

import ctypes
import functools
import os
import re
import time
from pathlib import Path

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


@triton.jit(do_not_specialize=["count", "mask"])
def pattern_kernel(x, count, stride, mask, writes, BLOCK: tl.constexpr):
    """A `mask` shuffles the numbers up to it. Each access is to one element."""
    places = (tl.program_id(0) % (count // BLOCK) * BLOCK + tl.arange(0, BLOCK)) * stride
    if mask:
        for _ in tl.static_range(3):
            places = places * 0x2545F491 & mask
            places ^= places >> 11
    values = tl.load(x + places)
    tl.store(x + places, -values, (writes != 0) | (values == 77))


def status_mib(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


# The number of elements, their stride, the elements that they are drawn from, and how many blocks read each.
PATTERNS = {
    "Contiguous": (1 << 22, 1, 0, 0),
    "Every other": (1 << 22, 2, 0, 0),
    "Every other, read by three blocks": (1 << 21, 2, 0, 3),
    "One of each row of 48": (1 << 20, 48, 0, 0),
    "A column, of 1,040": (1 << 16, 1040, 0, 0),
    "A random half, updated": (1 << 20, 1, 1 << 21, 0),
    "A random 64th, updated": (1 << 19, 1, 1 << 25, 0),
    "A random 64th, only read": (1 << 19, 1, 1 << 25, 1),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_shadow(record_property, pattern, dtype):
    """The kernel could write all that it reads, so every byte has a history."""
    from pytest_gpucheck.device.simulator.kernel_launch import recording
    from pytest_gpucheck.device.simulator.ptx.machine import FREE_ROOM

    count, stride, among, readers = PATTERNS[pattern]
    x = torch.ones(among or count * stride, dtype=getattr(torch, dtype), device=DEVICE)
    arguments = (x, count, stride, max(among - 1, 0), 0 if readers else 2, 1024)
    pattern_kernel[(1,)](*arguments)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before, began = status_mib("VmRSS"), time.process_time()
    with recording() as outcomes:
        pattern_kernel[(count // 1024 * max(readers, 1),)](*arguments)
    seconds, rise = time.process_time() - began, status_mib("VmHWM") - before
    touched, shadow = count * x.element_size() / 2**20, outcomes[0].shadow_bytes / 2**20
    free = FREE_ROOM / 2**20
    figures = (
        f"{figure:.2f}" for figure in (touched, shadow, max(shadow - free, 0) / touched, rise, seconds)
    )
    record_property("row", f"| {' | '.join([pattern, dtype, *figures])} |")
