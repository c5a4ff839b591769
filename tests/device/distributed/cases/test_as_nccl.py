"""These also run on torch's own ProcessGroupNCCL, over the stand-in runtime. Model-labelled."""

import gc
import time

import pytest
import torch
import torch.distributed as dist


def ones(*shape, device="cuda"):
    return torch.ones(shape or 8, device=device)


@pytest.fixture(autouse=True)
def process_group(request):
    device = torch.device("cuda:0") if "bound" in request.node.name else None
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    yield
    torch.cuda.synchronize()
    dist.destroy_process_group()


@pytest.mark.parametrize("async_op", [False, True])
def test_ok_refused_collective_queues_nothing(async_op):
    column = ones(4, 4)[:, 0]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(column, async_op=async_op)
    column.add_(1)


def test_ok_waiting_for_a_barrier_holds_the_host():
    loss = ones().to("cpu", non_blocking=True)
    dist.barrier(async_op=True).wait()
    loss.sum()


def test_ok_result_is_read_after_the_wait():
    first, second = ones(), ones()
    work = dist.all_reduce(first, async_op=True)
    with dist._coalescing_manager(device=torch.device("cuda", 0), async_ops=True) as batch:
        dist.all_reduce(second)
    work.wait()
    first.sum()
    batch.wait()
    second.sum()


def test_ok_blocking_barrier_holds_the_host():
    loss = ones().to("cpu", non_blocking=True)
    dist.barrier()
    loss.sum()


def test_ok_input_is_kept_until_the_work_is_done():
    gathered, shard = ones(), ones()
    future = dist.all_gather_into_tensor(gathered, shard, async_op=True).get_future()
    time.sleep(0.3)  # The watchdog sees it end, and the next collective releases its tensors.
    work = dist.all_reduce(ones(), async_op=True)
    del shard
    ones()
    future.wait()
    work.wait()


def test_bug_wait_on_another_stream_releases_the_input():
    gathered, shard = ones(), ones()
    work = dist.all_gather_into_tensor(gathered, shard, async_op=True)  # earlier
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
    del work
    del shard  # expect: reuse-race
    ones()


def test_bug_resized_storage_is_not_kept():
    gathered, shard = ones(), ones()
    work = dist.all_gather_into_tensor(gathered, shard, async_op=True)  # earlier
    shard.untyped_storage().resize_(0)  # expect: reuse-race
    ones()
    work.wait()


def test_ok_future_of_the_result_holds_the_host():
    values = ones()
    assert dist.all_reduce(values, async_op=True).get_future_result().wait() == 0
    values.sum()


def test_bug_destroying_a_group_waits_only_for_its_own_calls():
    ours, others, part = ones(), ones(), dist.new_group([0])
    dist.all_reduce(ours, group=part, async_op=True)
    dist.all_reduce(others, async_op=True)  # earlier
    dist.destroy_process_group(part)
    ours.sum()
    others.sum()  # expect: stream-race


def test_ok_dtypes_that_nccl_lacks():
    with pytest.raises(TypeError, match="not supported for NCCL process group: Short"):
        dist.broadcast(ones().short(), 0)
    with pytest.raises(RuntimeError, match="Unconvertible NCCL type Short"):
        dist.all_to_all_single(ones().short(), ones().short())


def test_ok_bound_group_refuses_another_device():
    with pytest.raises(dist.DistBackendError, match="not on device passed to init_process_group"):
        dist.all_reduce(ones(device="cuda:1"))


def test_ok_work_that_nobody_waits_for_keeps_its_memory():
    """Until the group's next call. DDP waits only for futures, so its last bucket outlives it."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    dist.all_reduce(torch.ones(2, device="cuda"), async_op=True).wait()
    assert torch.cuda.memory_allocated() == before
    dist.all_reduce(torch.ones(2, device="cuda"), async_op=True).get_future().wait()
    assert torch.cuda.memory_allocated() == before + 512
    for _ in range(3000):
        dist.barrier(device_ids=[0])
        if torch.cuda.memory_allocated() == before:
            break
        time.sleep(0.02)  # NCCL's watchdog must first see that it is done.
    assert torch.cuda.memory_allocated() == before
