"""A rank waits for a call that never comes. Model-labelled."""

import contextlib

import torch
import torch.distributed as dist
from ranks import launch
from torch.nn.parallel import DistributedDataParallel


def save(rank, state, written):
    if rank == 0:
        written.append(state.cpu())
    dist.barrier(device_ids=[rank])


def finish_training(rank, all_save):
    state, written = torch.ones(4, device="cuda"), []
    if all_save or rank == 0:
        save(rank, state, written)
    dist.barrier(device_ids=[rank])  # expect: collective-deadlock
    assert len(written) == (rank == 0)


def test_bug_save_called_on_rank_zero_only():
    """The barrier inside save() takes rank 1's only barrier, so rank 0's second has no partner."""
    launch(finish_training, all_save=False)


def test_ok_save_called_on_every_rank():
    """Only the writing depends on the rank."""
    launch(finish_training, all_save=True)


def train_on_uneven_shards(rank, join):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device="cuda"))
    with model.join() if join else contextlib.nullcontext():
        for _ in range(3 + rank):
            model.zero_grad()
            model(torch.ones(2, 4, device="cuda")).sum().backward()  # expect: collective-deadlock
    if join:
        assert model.module.bias.grad.item() == [2, 1][rank]


def test_bug_one_rank_has_a_batch_more():
    """Rank 0 has ended when rank 1 reduces its fourth gradient."""
    launch(train_on_uneven_shards, join=False)


def test_ok_uneven_shards_under_join():
    """The rank that is done answers the other's collectives, from other lines."""
    launch(train_on_uneven_shards, join=True)


def swap_halos(rank, take_turns):
    mine, theirs = torch.full((8,), float(rank), device="cuda"), torch.zeros(8, device="cuda")
    if take_turns and rank == 1:
        dist.recv(theirs, 0)
        dist.send(mine, 0)
    else:
        dist.send(mine, 1 - rank)  # expect: collective-deadlock
        dist.recv(theirs, 1 - rank)
    assert theirs.tolist() == [1 - rank] * 8


def test_bug_both_ranks_send_first():
    """A send may block until its receive starts, and each receive is queued behind a send."""
    launch(swap_halos, take_turns=False)


def test_ok_odd_rank_receives_first():
    """Each send finds its receive."""
    launch(swap_halos, take_turns=True)


def reduce_in_two_groups(rank, same_order):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    for group in groups:
        dist.barrier(group, device_ids=[rank])
    values = torch.ones(4, device="cuda")
    for group in groups if same_order or rank == 0 else reversed(groups):
        dist.all_reduce(values, group=group)  # expect: collective-deadlock
    assert values.tolist() == [4] * 4


def test_bug_two_groups_in_opposite_orders():
    """Each rank waits in the group that the other will use second."""
    launch(reduce_in_two_groups, same_order=False)


def test_ok_two_groups_in_one_order():
    """The ranks agree on the order across groups too."""
    launch(reduce_in_two_groups, same_order=True)


def make_groups(rank, all_call):
    if all_call or rank < 2:
        dist.new_group([0, 1])
    everyone = dist.new_group([0, 1, 2])
    count = torch.ones(1, device="cuda")
    dist.all_reduce(count, group=everyone)  # expect: collective-deadlock
    assert count.item() == 3


def test_bug_new_group_called_by_its_members_only():
    """Groups are named by a count of the calls, so rank 2 waits under another name than the rest."""
    launch(make_groups, size=3, all_call=False)


def test_ok_new_group_called_by_all():
    """Rank 2 makes the call for a group that it is not in."""
    launch(make_groups, size=3, all_call=True)
