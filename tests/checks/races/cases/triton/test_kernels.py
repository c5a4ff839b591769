"""Launches of Triton kernels. Model-labelled."""

import torch
import triton
import triton.language as tl


@triton.jit
def double(source, target, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(target + offsets, tl.load(source + offsets) * 2)


def test_bug_kernel_output_read_on_another_stream():
    """The kernel's store is not ordered before the default stream's read."""
    source, target = torch.ones(16, device="cuda"), torch.zeros(16, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        double[(1,)](source, target, 16)  # earlier
    target.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_two_kernels_share_an_input():
    """Both kernels only load from the shared tensor."""
    source = torch.ones(16, device="cuda")
    left, right = torch.zeros_like(source), torch.zeros_like(source)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        double[(1,)](source, left, 16)
    double[(1,)](source, right, 16)
    torch.cuda.current_stream().wait_stream(side)
    left + right


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


@triton.jit
def put(pointer, value):
    tl.store(pointer, value)


@triton.jit
def copy_rows(source, target, spare, rows, SIZE: tl.constexpr, SAVE: tl.constexpr):
    reading, writing = source + tl.arange(0, SIZE), target + tl.arange(0, SIZE)
    for _ in range(rows):
        put(writing, tl.load(reading))
        reading += SIZE
        writing += SIZE
    if SAVE:
        tl.store(spare, 1.0)


def test_bug_store_in_a_loop_and_a_helper():
    source, target = torch.ones(2, 16, device="cuda"), torch.zeros(2, 16, device="cuda")
    with torch.cuda.stream(forked()):
        copy_rows[(1,)](source, spare=source, target=target, rows=2, SIZE=16, SAVE=False)  # earlier
    source.sum()
    target[1].sum()  # expect: stream-race
    source.zero_()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_launch_does_not_wait_for_its_input():
    source, target = torch.ones(16, device="cuda"), torch.zeros(16, device="cuda")
    with torch.cuda.stream(forked()):
        source.add_(1)  # earlier
    double[(1,)](source, target, 16)  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_input_freed_while_the_kernel_reads():
    source, target = torch.ones(16, device="cuda"), torch.zeros(16, device="cuda")
    with torch.cuda.stream(forked()):
        double[(1,)](source, target, 16)  # earlier
    del source  # expect: reuse-race
    torch.ones(16, device="cuda")
    torch.cuda.synchronize()


def test_ok_two_kernels_fill_their_own_rows():
    source, target = torch.ones(16, device="cuda"), torch.zeros(2, 16, device="cuda")
    with torch.cuda.stream(forked()):
        double[(1,)](source, target[0], 16)
    double[(1,)](source, target[1], 16)
    torch.cuda.synchronize()


@triton.jit
def count(counter):
    tl.atomic_add(counter, 1.0)


def test_bug_counter_read_during_atomic_updates():
    """The two kernels do not race with each other."""
    counter = torch.zeros(1, device="cuda")
    with torch.cuda.stream(forked()):
        count[(4,)](counter)  # earlier
    count[(4,)](counter)
    counter.clone()  # expect: stream-race
    torch.cuda.synchronize()


def timed_once(launch, quantiles):
    launch()
    return [1.0] * 3


@triton.autotune([triton.Config({"SIZE": 8}), triton.Config({"SIZE": 16})], key=[], do_bench=timed_once)
@triton.jit
def clear(target, SIZE: tl.constexpr):
    tl.store(target + tl.arange(0, SIZE), 0.0)


def test_bug_autotuned_kernel():
    target = torch.ones(16, device="cuda")
    clear[(1,)](target)
    with torch.cuda.stream(forked()):
        clear[(1,)](target)  # earlier
    target.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_compiled_kernel_is_given_another_stream():
    source, target = torch.ones(16, device="cuda"), torch.zeros(16, device="cuda")
    compiled = double[(1,)](source, target, 16)
    compiled[(1, 1, 1)](source, target, 16, stream=forked().cuda_stream)  # earlier
    target.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_host_reads_what_a_kernel_is_writing():
    source, pinned = torch.ones(16, device="cuda"), torch.zeros(16).pin_memory()
    double[(1,)](source, pinned, 16)  # earlier
    pinned.sum()  # expect: host-race
    torch.cuda.synchronize()


def test_bug_two_kernels_write_one_tensor():
    source, target = torch.ones(16, device="cuda"), torch.zeros(16, device="cuda")
    with torch.cuda.stream(forked()):
        double[(1,)](source, target, 16)  # earlier
    double[(1,)](source, target, 16)  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_grid_is_empty():
    source, target = torch.ones(16, device="cuda"), torch.zeros(16, device="cuda")
    with torch.cuda.stream(forked()):
        double[(0,)](source, target, 16)
    target.sum()
