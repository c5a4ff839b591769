"""Tests that make a process group. Model-labelled."""

import pytest
import torch.distributed as dist


def join():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # expect: state-leak


def test_bug_group_is_never_destroyed():
    join()


def test_ok_cleaning_up_after_another_test():
    if dist.is_initialized():
        dist.destroy_process_group()


def test_ok_group_is_destroyed():
    join()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def group():
    join()
    yield
    dist.destroy_process_group()


def test_ok_subgroup_of_a_wider_fixtures_group(group):
    dist.barrier(dist.new_group([0]))
