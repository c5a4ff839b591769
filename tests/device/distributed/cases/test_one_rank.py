from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional


@pytest.fixture(autouse=True)
def process_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_bug_gathered_tensor_read_before_wait():
    """An asynchronous collective runs on its own stream until wait() joins it."""
    shard, whole = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    work = dist.all_gather_into_tensor(whole, shard, async_op=True)  # earlier
    whole.sum()  # expect: stream-race
    work.wait()


def test_ok_other_work_overlaps_the_collective():
    """Reading the collective's input meanwhile is fine, and its output is read after wait()."""
    shard, whole = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    work = dist.all_gather_into_tensor(whole, shard, async_op=True)
    doubled = shard * 2
    work.wait()
    assert (whole + doubled).sum().item() == 24


def test_bug_input_overwritten_before_wait():
    shard, whole = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    work = dist.all_gather_into_tensor(whole, shard, async_op=True)  # earlier
    shard.zero_()  # expect: stream-race
    work.wait()


def test_bug_wait_on_another_stream():
    """wait() holds back only the stream that is current."""
    values = torch.ones(8, device="cuda")
    work = dist.all_reduce(values, async_op=True)  # earlier
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
    values.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_input_from_a_side_stream():
    """A collective follows only the current stream."""
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.ones(8, device="cuda")  # earlier
    dist.all_reduce(values)  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_blocking_collective_on_a_side_stream():
    """It blocks its stream, not the host."""
    values, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(values)  # earlier
    values.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_only_the_earlier_work_is_waited_for():
    first, second = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    works = [dist.all_reduce(values, async_op=True) for values in (first, second)]  # earlier
    works[0].get_future().wait()
    first.sum()
    second.sum()  # expect: stream-race
    works[1].wait()


def test_ok_the_later_work_covers_the_earlier():
    first, second = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    works = [dist.all_reduce(values, async_op=True) for values in (first, second)]
    works[1].wait()
    assert (first + second).sum().item() == 16


def test_bug_two_groups_have_two_streams():
    values, other = torch.ones(8, device="cuda"), dist.new_group([0])
    work = dist.all_reduce(values, async_op=True)  # earlier
    dist.all_reduce(values, group=other, async_op=True).wait()  # expect: stream-race
    work.wait()


def test_bug_storage_freed_in_flight():
    """The work keeps the tensor alive, but not the memory of a storage that is resized."""
    shard, whole = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    work = dist.all_gather_into_tensor(whole, shard, async_op=True)  # earlier
    shard.untyped_storage().resize_(0)  # expect: reuse-race
    torch.ones(8, device="cuda")
    work.wait()


def test_ok_temporary_input_is_kept_until_wait():
    whole = torch.zeros(8, device="cuda")
    work = dist.all_gather_into_tensor(whole, torch.ones(8, device="cuda"), async_op=True)
    torch.ones(8, device="cuda")
    before = torch.cuda.memory_allocated()
    work.wait()
    assert torch.cuda.memory_allocated() < before
    assert whole.sum().item() == 8


def test_ok_nobody_waits():
    dist.all_reduce(torch.ones(8, device="cuda"), async_op=True)
    torch.ones(8, device="cuda")


def test_ok_polled_until_complete():
    values = torch.ones(8, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    while not work.is_completed():
        pass
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values.sum().item() == 8


def test_bug_polling_orders_nothing_else():
    values = torch.ones(8, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    later = torch.ones(8, device="cuda")  # earlier
    assert work.is_completed()
    with torch.cuda.stream(torch.cuda.Stream()):
        later.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_wait_with_a_timeout_blocks_the_host():
    values = torch.ones(8, device="cuda")
    dist.all_reduce(values, async_op=True).wait(timedelta(seconds=60))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values.sum().item() == 8


def test_ok_barrier_blocks_the_host():
    values = torch.ones(8, device="cuda")
    dist.barrier(device_ids=[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values.sum().item() == 8


def test_ok_root_reads_what_it_broadcasts():
    values = torch.ones(8, device="cuda")
    work = dist.broadcast(values, 0, async_op=True)
    assert values.sum().item() == 8
    work.wait()


def test_bug_root_overwrites_what_it_broadcasts():
    values = torch.ones(8, device="cuda")
    work = dist.broadcast(values, 0, async_op=True)  # earlier
    values.zero_()  # expect: stream-race
    work.wait()


def test_ok_future_orders_its_callback():
    values = torch.ones(8, device="cuda")
    future = dist.all_reduce(values, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] * 2).wait().sum().item() == 16


def test_ok_functional_collective_waits_at_first_use():
    assert functional.all_reduce(torch.ones(8, device="cuda"), "sum", dist.group.WORLD).sum().item() == 8


def test_bug_functional_collective_without_wait_tensor():
    total = torch.ops._c10d_functional.all_reduce(  # earlier
        torch.ones(8, device="cuda"), "sum", dist.group.WORLD.group_name
    )
    total.sum()  # expect: stream-race
    torch.ops._c10d_functional.wait_tensor(total)


def test_bug_coalesced_result_read_before_wait():
    first, second = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    with dist._coalescing_manager(device=torch.device("cuda", 0), async_ops=True) as batch:  # earlier
        dist.all_reduce(first)
        dist.all_reduce(second)
    first.sum()  # expect: stream-race
    batch.wait()
    second.sum()


def test_bug_gloo_result_read_before_wait():
    values = torch.ones(8, device="cuda")
    work = dist.all_reduce(values, group=dist.new_group(backend="gloo"), async_op=True)  # earlier
    values.sum()  # expect: stream-race
    work.wait()
    values.sum()


def test_ok_backend_looks_like_nccl():
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    assert dist.is_nccl_available() and isinstance(backend, dist.ProcessGroupNCCL)
    assert (dist.get_backend(), backend.name()) == ("nccl", "nccl")
    values = torch.ones(8, device="cuda")
    backend.allreduce([values]).wait()
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    dist.all_reduce(values, group=dist.new_group(pg_options=options))
    assert values.sum().item() == 8


def test_ok_errors_are_those_of_nccl():
    values = torch.ones(4, 4, device="cuda")
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(values[:, :2])
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(values.int(), dist.ReduceOp.BAND)
    with pytest.raises(ValueError, match="world_size times"):
        dist.all_gather_into_tensor(values[:2], values)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(values.cpu())


def test_ok_other_backends_keep_their_kernels():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    values = torch.ones(8, device="cuda")
    dist.all_reduce(values, async_op=True).wait()
    assert values.sum().item() == 8


@pytest.mark.parametrize("async_op", [False, True])
def test_ok_finished_collective_holds_no_memory(async_op):
    """A free that comes late, with the garbage collector, would hide a race."""
    before = torch.cuda.memory_allocated()
    if work := dist.all_reduce(torch.ones(8, device="cuda"), async_op=async_op):
        work.wait()
    del work
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("backend", [None, "cpu:gloo,cuda:nccl"])
def test_ok_group_bound_to_a_device(backend):
    dist.destroy_process_group()
    device = torch.device("cuda", 0)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (1, 1))
    values = torch.ones(8, device="cuda")
    for group in (dist.new_group([0]), mesh.get_group(1)):
        dist.all_reduce(values, dist.ReduceOp.AVG, group)
    dist.barrier()
    assert values.sum().item() == 8


def test_ok_compiled_collective():
    def mean(values):
        return functional.all_reduce(values * 2, "avg", dist.group.WORLD) + 1

    assert torch.compile(mean, fullgraph=True)(torch.ones(8, device="cuda")).sum().item() == 24


def test_bug_captured_collective_read_before_wait():
    gradients, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work = dist.all_reduce(gradients, async_op=True)  # earlier
        gradients.norm()  # expect: stream-race
        work.wait()
    graph.replay()


def test_bug_replayed_collective_read_on_another_stream():
    gradients, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(gradients)
    graph.replay()  # earlier
    with torch.cuda.stream(torch.cuda.Stream()):
        gradients.norm()  # expect: stream-race


def test_ok_functional_collective_in_a_graph():
    values, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = functional.all_reduce(values, "sum", dist.group.WORLD) + 1
    values.fill_(2)
    graph.replay()
    assert result.tolist() == [3] * 8
