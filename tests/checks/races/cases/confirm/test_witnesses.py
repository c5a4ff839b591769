"""Each racy test's name gives the witness that it must get."""

import random
import time
import unittest

import numpy as np
import pytest
import torch
import torch.distributed as dist

RUNS = {"stateful": 0}


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


@pytest.fixture(scope="module")
def shared():
    weights, calls = torch.zeros(4, device="cuda"), []
    torch.cuda.synchronize()
    return weights, calls


def test_fails_on_a_stale_read(shared):
    weights, calls = shared
    calls.append(1)
    with torch.cuda.stream(forked()):
        weights.add_(5)
    doubled = weights * 2
    torch.cuda.synchronize()
    assert doubled.tolist() == [10] * 4


def test_clean_and_sees_one_run_of_the_test_before(shared):
    assert shared[0].tolist() == [5] * 4 and shared[1] == [1]


def test_differs_at_one_element():
    x = torch.zeros(2, 3, device="cuda")
    with torch.cuda.stream(forked()):
        x[1, 2].fill_(7)
    x.clone()
    torch.cuda.synchronize()


def test_harmless_since_the_value_is_the_same():
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(forked()):
        x.fill_(1)
    assert x.sum().item() == 4
    torch.cuda.synchronize()


def test_fails_past_a_stream_that_waits_for_the_held_one():
    x, first, second = torch.zeros(4, device="cuda"), forked(), forked()
    with torch.cuda.stream(first):
        x.fill_(1)
    second.wait_stream(first)
    with torch.cuda.stream(second):
        x.nonzero_static(size=2)
    assert x.sum().item() == 4
    torch.cuda.synchronize()


def test_fails_when_freed_memory_is_reused():
    x = torch.ones(256, device="cuda")
    with torch.cuda.stream(forked()):
        total = x.sum()
    del x
    other = torch.full((256,), 3.0, device="cuda")
    torch.cuda.synchronize()
    assert total.item() == 256 and other[0].item() == 3


def test_fails_when_the_host_reads_too_soon():
    host = torch.arange(4.0, device="cuda").to("cpu", non_blocking=True)
    assert host.tolist() == [0, 1, 2, 3]


def test_fails_in_backward():
    weight = torch.ones(4, device="cuda", requires_grad=True)
    with torch.cuda.stream(forked()):
        (weight * 3).sum().backward()
    assert weight.grad.tolist() == [3] * 4


@pytest.fixture
def noise():
    return [random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device="cuda").item()]


def test_differs_with_the_same_random_numbers(noise, pytestconfig):
    with torch.cuda.stream(forked()):
        x = torch.rand(4, device="cuda")
    x.clone()
    torch.cuda.synchronize()
    drawn = noise, random.random(), np.random.rand(), torch.rand(1).item(), x.tolist()
    assert RUNS.setdefault("drawn", drawn) == drawn


def test_differs_in_a_test_that_cannot_run_twice():
    RUNS["stateful"] += 1
    with torch.cuda.stream(forked()):
        x = torch.ones(4, device="cuda")
    x.clone()
    torch.cuda.synchronize()
    assert RUNS["stateful"] == 1


def test_untried_since_the_second_run_has_no_race():
    if RUNS.setdefault("cached", now := time.monotonic_ns()) == now:
        with torch.cuda.stream(forked()):
            x = torch.ones(4, device="cuda")
        x.clone()
        torch.cuda.synchronize()


def test_fails_on_a_replay():
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph):
        x.add_(1)
    with torch.cuda.stream(forked()):
        graph.replay()
    assert x.tolist() == [1] * 4
    torch.cuda.synchronize()


@pytest.fixture
def group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("is_async", [False, True])
def test_fails_before_a_collective_has_written(group, is_async):
    part, whole = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    with torch.cuda.stream(forked()):
        work = dist.all_gather([whole], part, async_op=is_async)
    total = whole.sum()
    torch.cuda.synchronize()
    assert total.item() == 4 and (not is_async or work.wait.__qualname__.endswith("wait"))


def test_differs_though_the_group_ends_first(group):
    part, whole = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    work = dist.all_gather([whole], part, async_op=True)
    whole.sum()
    work.wait()


class TestWithSubtests(unittest.TestCase):
    def test_fails_in_a_subtest(self):
        for value in (1, 2):
            with self.subTest(value=value):
                with torch.cuda.stream(forked()):
                    x = torch.full((4,), value, device="cuda")
                self.assertEqual(x.tolist(), [value] * 4)
