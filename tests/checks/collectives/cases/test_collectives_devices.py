"""Each rank of an NCCL group needs a GPU of its own. Model-labelled."""

import os

import torch
import torch.distributed as dist
from ranks import launch


def no_device_chosen(rank):
    pass


def gather_names(rank):
    names = [None, None]
    dist.all_gather_object(names, f"rank {rank}")  # expect: shared-device
    assert names == ["rank 0", "rank 1"]


def test_bug_objects_gathered_with_no_device_chosen():
    """Objects travel on the current device, which is the first on both ranks."""
    launch(gather_names, place=no_device_chosen)


def test_ok_objects_gathered_after_set_device():
    """Each rank has chosen its own."""
    launch(gather_names)


def count_ranks(rank, device="cuda"):
    count = torch.ones(1, device=device)
    dist.all_reduce(count)
    assert count.item() == 2


def only_own_device_visible(rank):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    assert torch.cuda.device_count() == 1


def test_ok_each_rank_sees_another_gpu_as_its_first():
    """Both say cuda:0, and mean different GPUs."""
    launch(count_ranks, place=only_own_device_visible, device="cuda:0")


def devices_from_the_end(rank):
    torch.cuda.set_device(2 - rank)


def test_ok_device_number_differs_from_the_rank():
    """Any two different GPUs will do."""
    launch(count_ranks, place=devices_from_the_end)


def test_ok_gloo_ranks_share_a_gpu():
    """Only NCCL forbids it."""
    launch(count_ranks, place=no_device_chosen, backend="gloo")
