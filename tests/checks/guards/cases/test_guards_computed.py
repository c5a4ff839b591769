"""Wrong sizes and values that feed no branch, and their sound twins. Model-labelled."""

import math

import torch
from torch.export import Dim, export
from torch.testing import assert_close


def run(fn, *inputs, backend="eager"):
    assert_close(torch.compile(fn, backend=backend, dynamic=True)(*inputs), fn(*inputs))


def test_bug_size_of_new_tensor():
    """Traced at 30, wrong at 17."""

    def fn(x):
        return x.new_ones(-(x.size(0) // 2 // -4))  # expect: unsound-guard

    run(fn, torch.randn(30))


def test_ok_size_of_new_tensor():
    def fn(x):
        return x.new_ones((x.size(0) // 2 + 3) // 4)

    run(fn, torch.randn(30))


def test_bug_scalar_operand():
    """Traced at 30, wrong at 9. No decision is taken on the value."""

    def fn(x):
        tiles = -(x.size(0) // 2 // -4)  # expect: unsound-guard
        return x + tiles

    run(fn, torch.randn(30))


def test_bug_returned_size_in_export():
    class Tiles(torch.nn.Module):
        def forward(self, x):
            return x * 2, -(x.size(0) // 3 // -8)  # expect: unsound-guard

    export(Tiles(), (torch.randn(60),), dynamic_shapes={"x": {0: Dim.DYNAMIC}})


def test_ok_regrouped_float_operand():
    """Torch regroups the factors. The last bit of a scale is no fault."""

    def fn(x):
        n = x.size(0)
        return x * (n * 0.7 * 3) + x * n**-0.5 + x / math.sqrt(n) + x * (1 / n)

    run(fn, torch.randn(6), backend="aot_eager")


def test_ok_wrongly_simplified_value_that_nothing_uses():
    def fn(x):
        unused = -(x.size(0) // 2 // -4)
        return x * 2

    run(fn, torch.randn(30))


def test_bug_far_from_any_traced_size():
    """Only sizes above a million show it."""

    def fn(x):
        if -(x.size(0) // 2 // -1_000_003) > 1:  # expect: unsound-guard
            return x.sin()
        return x.cos()

    run(fn, torch.empty(3_000_000, device="meta"))


def test_bug_integer_argument():
    """Traced at 30, wrong at 17."""

    def fn(x, length):
        if -(length // 2 // -4) > 2:  # expect: unsound-guard
            return x.sin()
        return x.cos()

    run(fn, torch.randn(3), 30)


def test_bug_in_strict_export():
    class Head(torch.nn.Module):
        def forward(self, x):
            if -(x.size(0) // 3 // -8) > 2:  # expect: unsound-guard
                return x.mean(0)
            return x.amax(0)

    export(Head(), (torch.randn(60, 4),), dynamic_shapes={"x": {0: Dim.DYNAMIC}}, strict=True)


def test_bug_two_sizes_together():
    def fn(x, y):
        if int((x.size(0) - y.size(0)) / 3) != 0:  # expect: unsound-guard
            return x.sum() + y.sum()
        return x.sum() - y.sum()

    run(fn, torch.randn(20), torch.randn(7))
