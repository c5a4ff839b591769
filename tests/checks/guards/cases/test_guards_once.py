"""Claims that a function compiles once. Model-labelled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

once = pytest.mark.gpucheck_compiles_once


def dynamic(fn):
    return torch.compile(fn, backend="eager", dynamic=True)


@once("x", min=2, max=4096)
def test_ok_any_batch():
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU())

    def fn(x):
        return model(x).flatten()

    dynamic(fn)(torch.randn(9, 6))


@once("x", min=2, max=4096)
def test_bug_branch_on_the_batch():
    def fn(x):
        x = x + 1
        if x.size(0) > 1000:  # expect: recompile
            return x.sum(0)
        return x.mean(0)

    dynamic(fn)(torch.randn(9, 6))


@once("x", min=2, max=1000)
def test_ok_branch_outside_the_range():
    def fn(x):
        return x.sum(0) if x.size(0) > 1000 else x.mean(0)

    dynamic(fn)(torch.randn(9, 6))


@once("x", min=2, max=2**31)
def test_bug_one_size_in_two_billion():
    def fn(x):
        if x.size(0) % 1_000_003 == 777_777:  # expect: recompile
            return x.sum()
        return x.mean()

    dynamic(fn)(torch.randn(9))


def add_rows(x):
    return sum(x[row] for row in range(x.size(0)))  # expect: recompile


@once("x", min=4, max=64)
def test_bug_loop_over_the_batch():
    dynamic(lambda x: add_rows(x) * 2)(torch.randn(4, 6))


@once("x", min=2, max=64)
def test_bug_first_call_is_static():
    def fn(x):  # expect: recompile
        return x * 2

    compiled = torch.compile(fn, backend="eager")
    compiled(torch.randn(2))
    compiled(torch.randn(5))


@once("x", min=1, max=64)
def test_bug_size_one():
    def fn(x):  # expect: recompile
        return x * 2

    dynamic(fn)(torch.randn(5))


@once("x", min=0, max=64)
def test_ok_size_one_when_unbacked():
    x = torch.randn(5, 3)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    torch.compile(lambda x: x * 2, backend="eager")(x)


@once("x", min=2, max=64)
def test_bug_sizes_that_happen_to_be_equal():
    def fn(x):  # expect: recompile
        return x * 2

    dynamic(fn)(torch.randn(8, 8))


@once("x", min=2, max=64)
def test_bug_declared_range_is_narrower():
    def fn(x):  # expect: recompile
        return x * 2

    x = torch.randn(8)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=32)
    torch.compile(fn, backend="eager")(x)


@once("tokens", "mask", dim=0, min=2, max=512)
@once("tokens", "mask", dim=1, min=2, max=2048)
def test_ok_two_inputs_and_two_dims():
    def fn(**batch):
        x = batch["tokens"] * batch["mask"].unsqueeze(-1)
        return F.scaled_dot_product_attention(x, x, x).reshape(-1, 8)

    dynamic(fn)(tokens=torch.randn(3, 5, 8), mask=torch.ones(3, 5))


@once("x", dim=-1, min=16, max=512)
def test_ok_channels_last():
    x = torch.randn(2, 3, 20, 24).contiguous(memory_format=torch.channels_last)
    dynamic(lambda x: x.relu().sum(1))(x)


@once("x", min=2, max=512)
def test_ok_slice_of_a_larger_tensor():
    dynamic(lambda x: x.sum(1))(torch.randn(20, 12)[3:8, :7])


@once("steps", min=0, max=100)
def test_bug_integer_argument():
    def fn(x, steps):
        if steps % 50 == 49:  # expect: recompile
            return x * steps
        return x + steps

    dynamic(fn)(torch.randn(3), 7)


@once("batch", min=2, max=64)  # expect: recompile
def test_bug_no_such_input():
    dynamic(lambda x: x * 2)(torch.randn(5))


@once("x", dim=2, max=64)  # expect: recompile
def test_bug_no_such_dim():
    dynamic(lambda x: x * 2)(torch.randn(5))


@once("x", max=64)  # expect: recompile
def test_bug_nothing_is_compiled():
    pass
