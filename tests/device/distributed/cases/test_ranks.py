from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.complex64]


def of_rank(rank, length=8, dtype=torch.float32):
    return (torch.arange(length) + 10 * rank).to("cuda", dtype)


def finish(work):
    if work:
        work.wait()


def every_collective(rank, dtype, async_op):
    size = dist.get_world_size()
    everyone = [of_rank(other, dtype=dtype) for other in range(size)]
    total, share = sum(everyone), 8 // size
    mine = slice(rank * share, (rank + 1) * share)

    def fresh():
        return everyone[rank].clone()

    def blank(length=8):
        return torch.zeros(length, dtype=dtype, device="cuda")

    finish(dist.all_reduce(values := fresh(), async_op=async_op))
    assert torch.equal(values, total)
    finish(dist.reduce(values := fresh(), 1, async_op=async_op))
    assert torch.equal(values, total if rank == 1 else everyone[rank])
    finish(dist.broadcast(values := fresh(), 1, async_op=async_op))
    assert torch.equal(values, everyone[1])
    finish(dist.all_gather(parts := [blank() for _ in everyone], fresh(), async_op=async_op))
    assert torch.equal(torch.cat(parts), torch.cat(everyone))
    finish(dist.all_gather_into_tensor(values := blank(8 * size), fresh(), async_op=async_op))
    assert torch.equal(values, torch.cat(everyone))
    finish(dist.all_to_all_single(values := blank(), fresh(), async_op=async_op))
    assert torch.equal(values, torch.cat([one[mine] for one in everyone]))
    parts = [blank(share) for _ in everyone]
    finish(dist.all_to_all(parts, list(fresh().split(share)), async_op=async_op))
    assert torch.equal(torch.cat(parts), values)
    finish(dist.scatter(values := blank(), everyone if rank == 0 else None, 0, async_op=async_op))
    assert torch.equal(values, everyone[rank])
    if not dtype.is_complex:
        parts = [blank() for _ in everyone] if rank == 1 else None
        finish(dist.gather(fresh(), parts, 1, async_op=async_op))
        assert rank != 1 or torch.equal(torch.cat(parts), torch.cat(everyone))
        finish(dist.reduce_scatter_tensor(values := blank(share), fresh(), async_op=async_op))
        assert torch.equal(values, total[mine])
        finish(dist.reduce_scatter(values := blank(share), list(fresh().split(share)), async_op=async_op))
        assert torch.equal(values, total[mine])
    finish(dist.barrier(async_op=async_op, device_ids=[torch.cuda.current_device()]))


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ok_every_collective(four_ranks, dtype, async_op):
    four_ranks(every_collective, dtype, async_op)


def reductions(rank):
    results = []
    for op in (dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
        dist.all_reduce(value := torch.tensor(rank + 2.0, device="cuda"), op)
        results.append(value.item())
    dist.all_reduce(value := torch.tensor(rank + 2.0, device="cuda"), dist._make_nccl_premul_sum(4.0))
    dist.all_reduce(flags := torch.tensor([rank == 0, False], device="cuda"))
    dist.all_reduce(torch.empty(0, device="cuda"))
    return [*results, value.item(), flags.tolist()]


def test_ok_reductions(two_ranks):
    assert two_ranks(reductions) == [[2.5, 2, 3, 6, 20, [True, False]]] * 2


def uneven_shares(rank):
    parts = [torch.zeros(length, device="cuda") for length in (1, 3)]
    dist.all_gather(parts, of_rank(rank, 1 + 2 * rank))
    received = torch.zeros(2 + 2 * rank, device="cuda")
    dist.all_to_all_single(received, of_rank(rank, 3), [1 + rank] * 2, [1, 2])
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": rank})
    return torch.cat(parts).tolist(), received.tolist(), objects


def test_ok_uneven_shares(two_ranks):
    gathered, objects = [0, 10, 11, 12], [{"rank": 0}, {"rank": 1}]
    assert two_ranks(uneven_shares) == [(gathered, [0, 10], objects), (gathered, [1, 2, 11, 12], objects)]


def chained(rank):
    share, whole = torch.zeros(4, device="cuda"), torch.zeros(8, device="cuda")
    dist.reduce_scatter_tensor(share, of_rank(rank), async_op=True)
    dist.all_gather_into_tensor(whole, share, async_op=True)
    torch.cuda.synchronize()
    return whole.tolist()


def test_ok_one_collective_feeds_the_next(two_ranks):
    """They share a stream, and a device synchronize covers it."""
    assert two_ranks(chained) == [list(range(10, 26, 2))] * 2


def crossed(rank):
    values, message = of_rank(rank, 1), of_rank(rank, 1)
    dist.barrier(device_ids=[rank])
    if rank == 0:
        work = dist.all_reduce(values, async_op=True)
        dist.send(message, 1)
    else:
        dist.recv(message, 0)
        work = dist.all_reduce(values, async_op=True)
    work.wait()
    return values.item(), message.item()


def test_ok_an_async_collective_does_not_block_its_rank(two_ranks):
    assert two_ranks(crossed) == [(10, 0)] * 2


def ring(rank, batched):
    size, row = dist.get_world_size(), of_rank(rank, 2)
    steps = [(dist.irecv, row[:1], (rank - 1) % size), (dist.isend, row[1:], (rank + 1) % size)]
    if batched:
        works = dist.batch_isend_irecv([dist.P2POp(*step) for step in steps])
    else:
        works = [function(tensor, peer) for function, tensor, peer in steps]
    for work in works:
        work.wait()
    return row[0].item()


@pytest.mark.parametrize("batched", [False, True])
def test_ok_ring(four_ranks, batched):
    assert four_ranks(ring, batched) == [31, 1, 11, 21]


def read_before_receive_ends(rank):
    values = of_rank(rank)
    work = dist.irecv(values, 1) if rank == 0 else dist.isend(values, 0)  # earlier
    values.sum()  # expect: stream-race
    work.wait()


def test_bug_read_before_receive_ends(two_ranks):
    two_ranks(read_before_receive_ends)


def refill_before_send_ends(rank):
    values = of_rank(rank)
    if rank == 0:
        work = dist.isend(values, 1)  # earlier
        values.zero_()  # expect: stream-race
        work.wait()
    else:
        dist.recv(values, 0)


def test_bug_refill_before_send_ends(two_ranks):
    two_ranks(refill_before_send_ends)


def send_a_temporary(rank):
    if rank == 0:
        dist.isend(of_rank(5), 1)
        return of_rank(0)[0].item()
    dist.recv(values := of_rank(0), 0)
    return values[0].item()


def test_ok_send_records_its_stream(two_ranks):
    assert two_ranks(send_a_temporary) == [0, 50]


def read_during_broadcast(rank):
    values = of_rank(rank)
    work = dist.broadcast(values, 0, async_op=True)  # earlier
    values.sum()  # expect: stream-race
    work.wait()


def test_bug_only_the_receiver_of_a_broadcast_races(two_ranks):
    two_ranks(read_during_broadcast)


def read_during_reduce(rank):
    values = of_rank(rank)
    work = dist.reduce(values, 0, async_op=True)  # earlier
    values.sum()  # expect: stream-race
    work.wait()


def test_bug_only_the_root_of_a_reduce_races(two_ranks):
    two_ranks(read_during_reduce)


def poll(rank):
    values = of_rank(rank, 1)
    work = dist.all_reduce(values, async_op=True)
    while not work.is_completed():
        pass
    return values.item()


def test_ok_polling(two_ranks):
    assert two_ranks(poll) == [10, 10]


def over_gloo(rank):
    group = dist.new_group(backend="gloo")
    dist.all_reduce(total := of_rank(rank, 1), group=group)
    dist.all_gather(parts := [of_rank(0, 1), of_rank(0, 1)], of_rank(rank, 1), group=group)
    mixed = of_rank(rank, 1).to("cpu" if rank else "cuda")
    dist.broadcast(mixed, 1, group=group, async_op=True).wait()
    dist.barrier(group)
    return total.item(), torch.cat(parts).tolist(), mixed.item()


def test_ok_gloo_with_cuda_tensors(two_ranks):
    assert two_ranks(over_gloo) == [(10, [0, 10], 10)] * 2


def gloo_messages(rank):
    """A second wait for one of these would take the next message."""
    group, received = dist.new_group(backend="gloo"), []
    for step in range(3):
        values = torch.tensor([step * rank])
        work = dist.isend(values, 0, group) if rank else dist.irecv(values, 1, group)
        work.wait(timedelta(seconds=60)) if step else work.wait()
        assert work.is_completed()
        received.append(values.item())
    with pytest.raises(RuntimeError, match="only tensors that are on the CPU"):
        dist.send(of_rank(rank), 0, group) if rank else dist.recv(of_rank(rank), 1, group)
    return received


def test_ok_gloo_messages_are_waited_for_once(two_ranks):
    assert two_ranks(gloo_messages) == [[0, 1, 2]] * 2


def in_debug_mode(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    dist.all_reduce(values := of_rank(rank, 1), group=group)
    dist.barrier(group)
    dist.destroy_process_group(group)
    return values.item()


def test_ok_debug_mode(two_ranks):
    assert two_ranks(in_debug_mode) == [10, 10]


def exchange_large_tensors(rank):
    """Far more than a socket holds, in both directions at once."""
    values = torch.full((1 << 21,), rank + 1, dtype=torch.int32, device="cuda")
    work = dist.all_reduce(values, group=(group := dist.new_group()), async_op=True)
    dist.destroy_process_group(group)
    return work.is_completed(), values.min().item(), values.max().item()


def test_ok_destroying_a_group_completes_its_calls(two_ranks):
    assert two_ranks(exchange_large_tensors) == [(True, 3, 3)] * 2


def in_subgroups(rank):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    dist.all_reduce(first := of_rank(rank, 1), group=pairs[rank // 2])
    dist.group.WORLD.bound_device_id = torch.device("cuda", rank)
    dist.all_reduce(second := of_rank(rank, 1), group=dist.split_group(split_ranks=[[0, 2], [1, 3]]))
    return first.item(), second.item()


def test_ok_subgroups(four_ranks):
    assert four_ranks(in_subgroups) == [(10, 20), (10, 40), (50, 20), (50, 40)]


def replayed_collectives(rank, async_op):
    values, gathered, theirs = of_rank(rank), torch.full((16,), 7.0, device="cuda"), of_rank(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        finish(dist.all_reduce(total := values * 2, async_op=async_op))
        finish(dist.all_gather_into_tensor(gathered, values + 1, async_op=async_op))
        exchange = [dist.P2POp(dist.irecv, theirs, 1 - rank), dist.P2POp(dist.isend, values, 1 - rank)]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
        result = total + theirs
    assert gathered.tolist() == [7] * 16  # A capture computes nothing.
    for step in range(3):
        everyone = [of_rank(other) + step for other in range(2)]
        values.copy_(everyone[rank])
        graph.replay()
        assert torch.equal(result, 2 * sum(everyone) + everyone[1 - rank])
        assert torch.equal(gathered, torch.cat(everyone) + 1)


@pytest.mark.parametrize("async_op", [False, True])
def test_ok_collectives_in_a_graph(two_ranks, async_op):
    two_ranks(replayed_collectives, async_op)


def replayed_training_step(rank):
    torch.manual_seed(0)
    side, layer = torch.cuda.Stream(), torch.nn.Linear(8, 1, bias=False, device="cuda")
    batch = of_rank(rank)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(11):  # As torch's manual asks, since DDP times its first steps.
            model.zero_grad()
            model(batch).sum().backward()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        model(batch).sum().backward()
    batch += 1
    graph.replay()
    assert torch.equal(layer.weight.grad[0], (of_rank(0) + of_rank(1)) / 2 + 1)


def test_ok_ddp_in_a_graph(two_ranks):
    two_ranks(replayed_training_step)
