"""The tests that `benchmarks/races_scale.py` measures."""

import os

import pytest
import torch

OPERATORS = 12_800


def streams(count):
    """torch has 32 streams for each of four priorities."""
    return [torch.cuda.Stream(priority=-(index // 32)) for index in range(count)]


@pytest.mark.parametrize("operators", [100_000, 1_000_000])
def test_long(operators):
    first, second = streams(2)
    x = torch.ones(16, device="cuda")
    torch.cuda.synchronize()
    for _ in range(operators // 10):
        first, second = second, first
        first.wait_stream(second)
        with torch.cuda.stream(first):
            for _ in range(5):
                x.copy_(x * 1)
    torch.cuda.synchronize()


@pytest.mark.parametrize("count", [2, 13, 128])
@pytest.mark.parametrize("turn", range(int(os.environ.get("ROUNDS", "1"))))
def test_wide(count, turn):
    """Each stream forks, reads a shared tensor, adds to its row of another, and is joined."""
    main, sides = torch.cuda.current_stream(), streams(count)
    weight, rows = torch.ones(16, device="cuda"), torch.zeros(count, 16, device="cuda").unbind()
    for _ in range(OPERATORS // (count * 10)):
        for side, row in zip(sides, rows, strict=True):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                for _ in range(3):
                    product = weight * weight * weight * weight
                row.add_(product)
        for side in sides:
            main.wait_stream(side)
        weight.mul_(1)
    torch.cuda.synchronize()


@pytest.mark.parametrize("occurrences", [10_000, 100_000])
def test_racy(occurrences):
    x, side = torch.ones(16, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x.add_(1)
    for _ in range(occurrences):
        x.sum()
    torch.cuda.synchronize()
