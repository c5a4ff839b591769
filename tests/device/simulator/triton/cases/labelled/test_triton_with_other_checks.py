"""What the other checks see of a Triton kernel. Model-labelled."""

import torch
import triton
import triton.language as tl
from torch.testing import assert_close


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1, device="cuda").view(shape)


@triton.jit
def divide_kernel(x, y, out, size, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    tl.store(out + lane, tl.load(x + lane, lane < size) / tl.load(y + lane, lane < size), lane < size)


def test_bug_kernel_divides_zero_by_zero():
    x = ramp(12) - 1
    divide_kernel[(1,)](x, x.clone(), x, 12, BLOCK=16)  # expect: nan


def test_ok_only_masked_lanes_divide_zero_by_zero():
    """The output's last elements are never written, and held NaN before."""
    out = torch.full((16,), torch.nan, device="cuda")
    divide_kernel[(1,)](ramp(12), ramp(12), out, 12, BLOCK=16)


def test_ok_nan_was_given_and_overwritten():
    x = torch.tensor([1, torch.nan], device="cuda")
    divide_kernel[(1,)](x, ramp(2), x, 2, BLOCK=16)


def test_ok_nan_is_repaired_afterwards():
    x, out = ramp(12) - 1, torch.empty(12, device="cuda")
    divide_kernel[(1,)](x, x, out, 12, BLOCK=16)
    assert out.nan_to_num().sum().item() == 11


@triton.jit
def lookup_kernel(table, ids, out, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    tl.store(out + lane, tl.load(table + (tl.load(ids + lane) & 3)))  # either: uninitialized-read


def test_bug_index_was_never_written():
    ids = torch.empty(4, dtype=torch.int32, device="cuda")
    lookup_kernel[(1,)](ramp(4), ids, ramp(4), BLOCK=4)  # either: uninitialized-read


def test_bug_kernel_leaves_the_last_elements_unwritten():
    out = torch.empty(16, device="cuda")
    divide_kernel[(1,)](ramp(12), ramp(12), out, 12, BLOCK=16)
    assert out[:12].sum().item() == 12
    out.sum().item()  # expect: uninitialized-read


@triton.jit
def gather_kernel(table, ids, out, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    tl.store(out + lane, tl.load(table + tl.load(ids + lane)))  # expect: out-of-bounds


def replayed(ids):
    static, graph = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    table, out = ramp(4), ramp(4)
    with torch.cuda.graph(graph):
        gather_kernel[(1,)](table * 2, static, out, BLOCK=4)
    assert_close(out, ramp(4))
    static.copy_(torch.tensor(ids))
    graph.replay()
    return out.tolist()


def test_bug_replay_gets_an_index_past_the_end():
    replayed([0, 1, 2, 4])


def test_ok_replay_reads_a_tensor_that_the_capture_freed():
    assert replayed([3, 2, 1, 0]) == [8, 6, 4, 2]


@triton.jit
def padded_sum_kernel(x, sums, stride, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * stride + column)  # expect: out-of-bounds
    tl.store(sums + tl.program_id(0), tl.sum(tl.where(column < width, values, 0).to(tl.float32)))


def padded_sum(width):
    x, sums = torch.ones(2, 1024, device="cuda", dtype=torch.half)[:, :1001], torch.empty(2, device="cuda")
    padded_sum_kernel[(2,)](x, sums, 1024, width, BLOCK=1024)
    return sums.tolist()


def test_bug_one_half_past_the_view_is_summed():
    padded_sum(1002)


def test_ok_word_with_one_half_inside_the_view():
    assert padded_sum(1001) == [1001, 1001]
