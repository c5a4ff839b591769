"""Further ways to agree and to disagree, and the ways in which a rank ends. Model-labelled."""

import concurrent.futures
import contextlib
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import CONTEXT, launch
from torch.nn.parallel import DistributedDataParallel


def ones(size=4, dtype=None):
    return torch.ones(size, dtype=dtype, device="cuda")


def other_operators(rank):
    if rank:
        dist.all_gather([ones(), ones()], ones())
        dist.reduce_scatter(ones(), [ones(), ones()])
        dist.all_to_all([ones(2), ones(2)], [ones(2), ones(2)])
        dist.all_reduce(ones())
    else:
        dist.all_gather_into_tensor(ones(8), ones())
        dist.reduce_scatter_tensor(ones(), ones(8))
        dist.all_to_all_single(ones(), ones())
        functional.all_reduce(ones(), "sum", dist.group.WORLD).sum()
    dist.gather(ones(), [ones(), ones()] if rank else None, 1)
    dist.scatter(ones(), [ones(), ones()] if rank else None, 1)
    dist.all_reduce(ones(0, torch.int64 if rank else None))


def test_ok_other_operators_for_one_call():
    launch(other_operators)


def own_root(rank):
    dist.broadcast(ones(), rank)  # expect: collective-mismatch


def test_bug_each_rank_is_its_own_root():
    launch(own_root)


def odd_one_out(rank):
    dist.barrier()
    if rank == 2:
        dist.all_reduce(ones(1))  # expect: collective-mismatch
    else:
        dist.barrier()


def test_bug_barrier_meets_an_all_reduce():
    launch(odd_one_out, size=3)


def wrong_splits(rank):
    splits = [1, 3]
    dist.all_to_all_single(ones(), ones(), splits, splits)  # expect: collective-mismatch


def test_bug_splits_that_are_not_transposed():
    launch(wrong_splits)


def gather_short_part(rank):
    dist.gather(ones(4 - rank), None if rank else [ones(), ones()], 0)  # expect: collective-mismatch


def test_bug_gather_of_a_short_part():
    launch(gather_short_part)


def same_bytes(rank):
    values = ones(dtype=torch.int32 if rank else None)
    dist.recv(values, 0) if rank else dist.send(values, 1)  # expect: collective-mismatch


def test_bug_message_of_another_dtype():
    launch(same_bytes)


def lost_message(rank):
    if rank == 0:
        dist.send(ones(), 1)  # expect: collective-deadlock
    dist.barrier()


def test_bug_message_that_nobody_receives():
    launch(lost_message)


def exchange(rank, steps):
    for work in [step(ones(), 1 - rank) for step in steps]:  # expect: collective-deadlock
        work.wait()


@pytest.mark.parametrize("steps", [(dist.isend, dist.irecv), (dist.irecv, dist.isend)], ids=["send", "recv"])
def test_bug_unbatched_exchange(steps):
    launch(exchange, steps=steps)


def batched_exchange(rank):
    for _ in range(2):
        for work in dist.batch_isend_irecv(
            [dist.P2POp(step, ones(), 1 - rank) for step in (dist.isend, dist.irecv)]
        ):
            work.wait()


def test_ok_batched_exchange():
    launch(batched_exchange)


def wait_in_turn(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    for group in groups[:: -1 if rank else 1]:
        dist.all_reduce(ones(), group=group, async_op=True).wait()  # expect: collective-deadlock


def test_bug_waits_order_two_groups():
    launch(wait_in_turn)


def blocking_ring(rank):
    dist.send(ones(), (rank + 1) % 3)  # expect: collective-deadlock
    dist.recv(ones(), (rank - 1) % 3)


def test_bug_ring_of_blocking_sends():
    launch(blocking_ring, size=3)


def send_around_a_collective(rank):
    dist.barrier()
    if rank == 0:
        work = dist.isend(ones(), 1)  # expect: collective-deadlock
        dist.all_reduce(ones())
        work.wait()
    else:
        dist.all_reduce(ones())
        dist.recv(ones(), 0)


def test_bug_bound_group_queues_a_send_with_its_collectives():
    launch(send_around_a_collective, bound=True)


def test_ok_lazy_group_has_a_stream_for_the_send():
    launch(send_around_a_collective)


def a_stream_for_each_direction(rank):
    groups = [dist.new_group(), dist.new_group()]
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.send(ones(), 1 - rank, groups[rank])
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.recv(ones(), 1 - rank, groups[1 - rank])


def test_ok_send_holds_only_its_own_stream():
    launch(a_stream_for_each_direction)


def receive_ahead(rank):
    groups = [dist.new_group(), dist.new_group()]
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.recv(ones(), 1 - rank, groups[rank])
    dist.send(ones(), 1 - rank, groups[1 - rank])


def test_unchecked_receives_ahead_on_side_streams():
    launch(receive_ahead)


def die(rank):
    dist.barrier()
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 ended"):
        dist.barrier()


def test_unchecked_killed_rank():
    with pytest.raises(AssertionError, match=r"ended with \[0, -9\]"):
        launch(die)


def leave_early(rank, how):
    if rank == 0:
        return how and how(0)
    dist.all_reduce(ones())  # expect: collective-deadlock


@pytest.mark.parametrize(
    ("how", "tcp"), [(None, True), (sys.exit, False), (lambda status: os._exit(status), False)]
)
def test_bug_rank_ends_without_destroying_its_group(how, tcp):
    launch(leave_early, destroys=False, tcp=tcp, how=how)


def poll_for_ever(rank):
    dist.barrier()
    if rank:
        work = dist.irecv(ones(), 0)  # expect: collective-deadlock
        while not work.is_completed():
            time.sleep(0.01)


def test_bug_polling_for_a_message_that_never_comes():
    launch(poll_for_ever)


def never_waited_for(rank):
    dist.barrier()
    if rank:
        dist.all_reduce(ones(), async_op=True)  # expect: collective-deadlock


def test_bug_extra_collective_that_nobody_waits_for():
    launch(never_waited_for)


def with_idle_threads(rank):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        batches = iter(torch.utils.data.DataLoader(range(4), num_workers=1))
        next(batches)
        dist.recv(ones(), 1 - rank)  # expect: collective-deadlock


def test_bug_idle_threads_cannot_help():
    launch(with_idle_threads)


def late_thread(rank):
    groups = [dist.new_group(), dist.new_group()]

    def send():
        time.sleep(1.5)
        with torch.cuda.device(rank), torch.cuda.stream(torch.cuda.Stream()):
            dist.send(ones(), 1 - rank, groups[rank])

    (sender := threading.Thread(target=send, daemon=True)).start()
    dist.recv(ones(), 1 - rank, groups[1 - rank])
    sender.join()


def test_ok_sleeping_thread_makes_the_call():
    launch(late_thread)


def backward_against_a_barrier(rank):
    model, side = DistributedDataParallel(torch.nn.Linear(4, 1, device="cuda")), dist.new_group()
    loss = model(ones()).sum()
    if rank == 0:
        dist.barrier(side)
    loss.backward()  # expect: collective-deadlock


def test_bug_backward_waits_for_a_rank_in_a_barrier():
    launch(backward_against_a_barrier)


def fail_on_rank_one(rank):
    dist.barrier()
    if rank == 1:
        raise ValueError("no such file")
    dist.all_reduce(ones())


@pytest.mark.parametrize("destroys", [False, True])
def test_ok_peer_fails_by_itself(destroys):
    with pytest.raises(AssertionError, match=r"ended with \[1, 1, 1\]"):
        launch(fail_on_rank_one, size=3, destroys=destroys)


def refused_on_one_rank(rank):
    if rank:
        with pytest.raises(ValueError, match="contiguous"):
            dist.all_reduce(ones(8)[::2])
    dist.all_reduce(ones(3))


def test_ok_refused_call_is_no_call():
    launch(refused_on_one_rank)


def two_jobs_at_one_store(rank, port):
    for size in (2, 3):
        dist.destroy_process_group()
        store = dist.PrefixStore(str(size), dist.FileStore(port))
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
        for _ in range(2):
            group = dist.new_group([0, 1], use_local_synchronization=True)
            dist.all_reduce(ones(size), group=group)
            dist.destroy_process_group(group)


def test_ok_names_that_return(tmp_path):
    launch(two_jobs_at_one_store, port=str(tmp_path / "store"))


def replay_unevenly(rank):
    values, graph = ones(), torch.cuda.CUDAGraph()
    dist.all_reduce(values)
    with torch.cuda.graph(graph):
        dist.all_reduce(values)  # expect: collective-deadlock
    for _ in range(1 + rank):
        graph.replay()


def test_bug_one_replay_more():
    launch(replay_unevenly)


def barrier_with_no_device(rank):
    dist.barrier()
    dist.all_reduce(torch.ones(1, device=f"cuda:{rank}"))


def test_ok_barrier_goes_by_the_rank():
    launch(barrier_with_no_device, place=int)


def hide_too_late(rank):
    torch.ones(1, device="cuda")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)


def count(rank):
    dist.all_reduce(ones())  # expect: shared-device


def test_bug_devices_hidden_after_cuda_has_started():
    launch(count, place=hide_too_late)


def agree_to_share(rank):
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"


def test_ok_nccl_is_told_to_share():
    launch(count, place=agree_to_share)


def epochs_under_join(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device="cuda"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            for _ in range(2 + rank):
                optimizer.zero_grad()
                model(ones() * rank).sum().backward()
                optimizer.step()


def test_ok_steps_under_join():
    launch(epochs_under_join)


def bypass_the_wrapper(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device="cuda"))
    model.module(ones() * rank).sum().backward()
    torch.optim.Adam(model.parameters()).step()  # expect: replica-drift


def test_bug_forward_past_the_wrapper():
    launch(bypass_the_wrapper)


def unfreeze_after_wrapping(rank):
    layer = torch.nn.Linear(4, 1, device="cuda")
    layer.weight.requires_grad_(False)
    model, optimizer = DistributedDataParallel(layer), torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        model(ones() * rank).sum().backward()
        optimizer.step()  # expect: replica-drift
        layer.weight.requires_grad_()


def test_bug_parameter_unfrozen_after_wrapping():
    launch(unfreeze_after_wrapping)


def partner_of_the_test(store):
    torch.cuda.set_device(1)
    dist.init_process_group("nccl", store, rank=1, world_size=2)
    dist.all_reduce(ones(), dist.ReduceOp.MAX)


def test_bug_the_test_is_a_rank_itself(tmp_path):
    store = f"file://{tmp_path}/store"
    partner = CONTEXT.Process(target=partner_of_the_test, args=(store,))
    partner.start()
    dist.init_process_group("nccl", store, rank=0, world_size=2)
    with contextlib.closing(partner):
        dist.all_reduce(ones())  # expect: collective-mismatch
        dist.destroy_process_group()
        partner.join()
