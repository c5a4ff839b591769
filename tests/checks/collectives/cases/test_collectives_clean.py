"""Correct programs in which the ranks do not do the same thing. Model-labelled."""

import threading
import time

import torch
import torch.distributed as dist
from ranks import launch
from torch.nn.parallel import DistributedDataParallel


def full(size, value):
    return torch.full((size,), float(value), device="cuda")


def late_arrival(rank):
    total = full(1, 1)
    dist.all_reduce(total)
    if rank == 1:
        time.sleep(1.5)
    dist.all_reduce(total)
    assert total.item() == 4


def test_ok_slow_rank():
    """The wait outlasts the time in which a deadlock is proved."""
    launch(late_arrival)


def overlapping_pairs(rank):
    left, right = dist.new_group([0, 1]), dist.new_group([1, 2])
    short, long = full(2, 1), full(5, 1)
    if rank <= 1:
        dist.all_reduce(short, group=left)
        assert short.tolist() == [2] * 2
    if rank >= 1:
        time.sleep(1)
        for _ in range(3):
            dist.all_reduce(long, group=right)
        assert long.tolist() == [8] * 5


def test_ok_subgroups_go_on_after_a_rank_has_ended():
    """Each group has its own sequence of calls, and rank 0 is not needed for the second."""
    launch(overlapping_pairs, size=3)


def ring(rank):
    mine, previous = full(4, rank), full(4, -1)
    steps = [dist.P2POp(dist.isend, mine, (rank + 1) % 3), dist.P2POp(dist.irecv, previous, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(steps):
        work.wait()
    assert previous.tolist() == [(rank - 1) % 3] * 4


def test_ok_batched_ring_lists_its_sends_first():
    """The calls of one batch progress together."""
    launch(ring, size=3)


def route_tokens(rank):
    sending = [[1, 3], [0, 2]][rank]
    receiving = [[1, 0], [3, 2]][rank]
    received = torch.empty(sum(receiving), device="cuda")
    dist.all_to_all_single(received, full(sum(sending), rank), receiving, sending)
    assert received.tolist() == [[0], [0, 0, 0, 1, 1]][rank]


def test_ok_uneven_all_to_all():
    """Sizes need only agree pair by pair, and may be zero."""
    launch(route_tokens)


def accumulate(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device="cuda"))
    batch = torch.ones(1, 4, device="cuda")
    with model.no_sync():
        for _ in range(1 + 2 * rank):
            model(batch).sum().backward()
    model(batch).sum().backward()
    assert model.module.bias.grad.item() == 3


def test_ok_different_numbers_of_steps_under_no_sync():
    """Only the last backward pass communicates."""
    launch(accumulate)


def gather_lists(rank):
    lists = [None, None]
    dist.all_gather_object(lists, list(range(1 + 50 * rank)))
    assert [len(one) for one in lists] == [1, 51]


def test_ok_objects_of_different_sizes():
    """Torch pads the shorter one with bytes that nothing wrote, and drops them on the host."""
    launch(gather_lists)


def wait_in_any_order(rank):
    buckets = [full(size, 1) for size in (2, 3, 4)]
    works = [dist.all_reduce(bucket, async_op=True) for bucket in buckets]
    for work in reversed(works) if rank else works:
        work.wait()
    assert torch.cat(buckets).tolist() == [2] * 9


def test_ok_works_waited_in_another_order():
    """The order of the calls counts, not that of the waits."""
    launch(wait_in_any_order)


def share_weights(rank):
    if rank == 0:
        dist.broadcast(full(6, 7), 0, async_op=True).wait()
    else:
        weights = torch.empty(2, 3, device="cuda")
        dist.broadcast(weights, 0)
        assert weights.tolist() == [[7] * 3] * 2


def test_ok_one_collective_from_two_branches():
    """Line, shape and async_op differ. NCCL sees six floats from rank 0 on both sides."""
    launch(share_weights)


def gather_ragged(rank):
    parts = [full(2, -1), full(3, -1)]
    dist.all_gather(parts, full(2 + rank, rank))
    assert torch.cat(parts).tolist() == [0, 0, 1, 1, 1]


def test_ok_all_gather_into_outputs_of_the_right_sizes():
    """Inputs may differ if every rank's list of outputs says so."""
    launch(gather_ragged)


def save_in_the_background(rank):
    side, total = dist.new_group(backend="gloo"), full(1, 1)
    saver = threading.Timer(1.5 if rank == 0 else 0, dist.barrier, [side])
    saver.start()
    if rank == 1:
        saver.join()
    dist.all_reduce(total)
    assert total.item() == 2
    saver.join()


def test_ok_another_thread_ends_the_wait():
    """For a while both main threads wait, until rank 0's saver joins the gloo barrier."""
    launch(save_in_the_background)
