"""The parts of PTX that random kernels do not reach, and how a launch ends."""

import ctypes
import math
import signal
from pathlib import Path

import numpy as np
import pytest
from bare_engine import aligned, compiled, launch, run_clean
from numpy.testing import assert_allclose, assert_array_equal

from pytest_gpucheck.device.simulator.ptx.interface import Status


@pytest.fixture(scope="module")
def module():
    return compiled(Path(__file__).with_name("cuda") / "features.cu", "-arch=compute_80")


def zeros(shape, dtype=np.int32):
    return aligned(np.zeros(shape, dtype))


def test_maths_library(module):
    x = aligned(np.linspace(-9, 9, 64, dtype=np.float32))
    out, precise, v = zeros((9, 64), np.float32), zeros((5, 64), float), x.astype(float)
    run_clean(module, "library", 1, 64, x, out, precise)
    erf = [math.erf(each) for each in v]
    singles = [np.exp(v), np.log(abs(v)), np.sin(v), np.tanh(v), erf, abs(v) ** 1.5, np.arctan(v), np.exp(v)]
    assert_allclose(out, [*singles, abs(v) ** -0.5], rtol=1e-6)
    assert_allclose(precise, [np.exp(v), np.log(abs(v)), np.sin(v * 1e9), erf, np.cbrt(v)], rtol=1e-15)


def test_directed_rounding_flushing_and_one_rounding_of_a_half_sum(module):
    """The product of the halves lies midway between two halves, and a float would lose the addend."""
    x, out = aligned(np.float32([1, 2**-30, 1e-40, 3, 683, 2**-24])), zeros(7, np.float32)
    run_clean(module, "roundings", 1, 1, x, out)
    assert out.tolist() == [1, 1 + 2**-23, -1, 2**24 + 2, 0, x[2], 2050]


def test_shuffles_votes_and_reductions(module):
    run_clean(module, "exchanges", 1, 64, out := zeros((64, 10)))
    for t, row in enumerate(out.view(np.uint32).tolist()):
        expected = [
            t - 3 * (t % 8 >= 3),
            t + 3 * (t % 16 < 13),
            t // 4 * 4 + 1,
            0x49249249,
            15 << t % 32 // 4 * 4,
        ]
        expected += [-(t // 16 * 16), 13 + 100, 1 - t if t % 2 else t + 1, t // 8 * 64 + 28, 5 * t + 7]
        assert row == [each % 2**32 for each in expected]


def test_atomics(module):
    whole, single, precise, halves = zeros(5), zeros(2, np.float32), zeros(1, float), zeros(2, np.float16)
    run_clean(module, "atomics", 3, 33, whole, single, precise, halves)
    assert whole.tolist() == [sum(range(99)), 5 - 98, np.bitwise_xor.reduce(np.arange(99) * 3), 99 % 10, 198]
    assert [*single, *precise, *halves] == [25, 24.5, 24.75, 99, -198]


@pytest.mark.parametrize(
    ("name", "factor", "total", "shape", "transposed"),
    [
        ("wmma_half", np.float16, np.float32, (16, 16, 16), ""),
        ("wmma_half_sums", np.float16, np.float16, (32, 8, 16), "ab"),
        ("wmma_bytes", np.int8, np.int32, (8, 32, 16), "b"),
        ("wmma_tf32", np.float32, np.float32, (16, 16, 8), "b"),
    ],
)
def test_fragments(module, name, factor, total, shape, transposed):
    (m, n, k), (a, b, c) = shape, np.random.default_rng(0).integers(-8, 9, (3, 32, 32))
    expected = c.copy()
    expected[:m, :n] += (a.T if "a" in transposed else a)[:m, :k] @ (b.T if "b" in transposed else b)[:k, :n]
    # TF32 has no room for what this adds to a float.
    factors = [
        aligned((each * (1 + 2**-12) if factor is np.float32 else each).astype(factor)) for each in (a, b)
    ]
    run_clean(module, name, 1, 32, *factors, found := aligned(c.astype(total)))
    assert_array_equal(found, expected)


def test_transposed_matrix(module):
    x = aligned(np.arange(64, dtype=np.uint16).reshape(8, 8))
    run_clean(module, "transposed", 1, 32, x, out := zeros((8, 8), np.uint16))
    assert_array_equal(out, x.T)


def test_asynchronous_copy_is_writing_until_its_wait(module):
    x, out = aligned(np.arange(1, 257, dtype=np.float32)), zeros(256, np.float32)
    run_clean(module, "staged", 1, 64, x, out, 1)
    assert out[::-1].tolist() == [1, 2, 0, 0, *range(5, 257)]
    assert {hazard.rule for hazard in launch(module, "staged", 1, 64, x, out, 0).hazards} == {"kernel-race"}


def test_barrier_in_shared_memory(module):
    x, out = aligned(np.arange(256, dtype=np.float32).reshape(4, 64)), zeros((4, 64), np.float32)
    run_clean(module, "staged_by_a_barrier", 2, 64, x, out)
    assert_array_equal(out, x[:, ::-1])


def test_rare_instructions_on_bits(module):
    run_clean(module, "bit_ranges", 1, 1, out := zeros(7))
    assert out.tolist() == [0xA5 - 256, -(2**28), 12 ^ 10 ^ 6, 0x12347FFE, -3, -(2**31), 101]


def test_indirect_calls_and_variables(module):
    run_clean(module, "indirect", 1, 12, out := zeros(12))
    assert out.tolist() == [
        (-t if t % 2 else 2 * t) + 10 * (t % 4 + 1) + 4000 * (t % 3 > 0) for t in range(12)
    ]
    counts = [ctypes.c_int.from_address(module.variable("calls", device)[0]).value for device in (0, 1)]
    assert counts == [12, 0]


def test_recursion_runs_up_to_its_limit(module):
    run_clean(module, "recursive", 1, 1, x := aligned(np.int32([6])))
    assert x[0] == 2**8 - 1
    assert launch(module, "recursive", 1, 1, aligned(np.int32([27]))).status is Status.UNSUPPORTED


def test_printing_and_assertions(module):
    x = aligned(np.float32([1.5, 2.25]))
    printed = run_clean(module, "prints", 1, 2, x).output
    assert printed == b"thread  0: 1.50 10000000000%\nthread  1: 2.25 10000000000%\n"
    run_clean(module, "asserts", 1, 1, x)
    failed = launch(module, "asserts", 1, 2, x)
    assert failed.status is Status.ASSERTED and b"Assertion `x[threadIdx.x] < 2` failed" in failed.assertion


def test_blocks_that_wait_for_later_blocks(module):
    run_clean(module, "whole_grid", 5, 64, values := zeros(320))
    assert values.tolist() == list(range(320))[::-1]
    run_clean(module, "chain", 40, 1, zeros(40), sums := zeros(40))
    assert sums.tolist() == [sum(range(block, 40)) for block in range(40)]


def test_lanes_that_spin_on_a_lock(module):
    run_clean(module, "locked", 2, 40, zeros(1), total := zeros(1))
    assert total[0] == 2 * sum(range(40))


def test_counted_barrier(module):
    run_clean(module, "producer_and_consumer", 1, 64, out := zeros(32))
    assert out.tolist() == list(range(32, 64))


@pytest.mark.parametrize(("blocks", "runs"), [(8, 8 * 1024), (129, 1)])
def test_scattered_writes_are_listed_up_to_a_limit(module, blocks, runs):
    out = zeros(blocks * 2048, np.int16)
    [storage] = run_clean(module, "every_other", blocks, 1024, out).storages
    assert (storage.is_exact, len(storage.written)) == (runs > 1, 2 * runs)
    assert (storage.written[0], storage.written[-1]) == (out.ctypes.data, out.ctypes.data + out.nbytes - 2)


def test_endless_kernel_ends_at_the_budget(module):
    assert launch(module, "endless", 3, 64, zeros(1), budget=100_000).status is Status.OVER_BUDGET


def test_signal_gets_through_to_an_endless_kernel(module):
    flag = zeros(1)
    launch(module, "endless", 1, 1, flag, budget=1)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            launch(module, "endless", 1, 1, flag, budget=2**62)
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_unknown_instruction_matters_only_if_reached(module):
    run_clean(module, "unknown", 1, 1, zeros(1), 0)
    outcome = launch(module, "unknown", 1, 1, zeros(1), 1)
    assert outcome.status is Status.UNSUPPORTED
    assert module.kernel("unknown").text_at(outcome.pc).startswith("vabsdiff4")


def test_tile_of_several_warps(module):
    run_clean(module, "large_tiles", 2, 128, out := aligned(np.zeros(256, np.int32)))
    assert out.tolist() == 2 * np.arange(128).reshape(2, 64).sum(1).repeat(64).tolist()


def test_shuffle_among_the_lanes_that_took_a_branch(module):
    run_clean(module, "coalesced", 1, 32, out := aligned(np.zeros(11, np.int32)))
    assert out.tolist() == list(range(30, -1, -3))


def test_swap_of_the_last_word_is_judged_by_the_bytes_that_it_changes(module):
    run_clean(module, "byte_counts", 1, 64, counts := aligned(np.zeros(7, np.uint8)), 7)
    assert counts.tolist() == [10, 9, 9, 9, 9, 9, 9]
    assert {one.rule for one in launch(module, "byte_counts", 1, 64, counts, 8).hazards} == {"out-of-bounds"}
