"""Custom operators that write slices of their arguments, and writers that we cannot see. Model-labelled."""

import ctypes

import torch

import pytest_gpucheck


def rotate(query: torch.Tensor, key: torch.Tensor) -> None:
    key.neg_()
    query[1:].neg_()  # expect: undeclared-write


rotate_one = torch.library.custom_op("slices::rotate_one", rotate, mutates_args=["key"])
rotate_both = torch.library.custom_op("slices::rotate_both", rotate, mutates_args=["query", "key"])


def test_bug_unmarked_slice_lies_between_the_rows_of_a_marked_one():
    rotate_one(*torch.ones(4, 8, device="cuda").chunk(2, 1))


def test_ok_both_slices_are_marked():
    rotate_both(*torch.ones(4, 8, device="cuda").chunk(2, 1))


def test_ok_one_tensor_is_both_arguments():
    values = torch.ones(4, device="cuda")
    rotate_one(values, values)


def test_ok_written_through_its_address():
    values = torch.empty(4, dtype=torch.int32, device="cuda")
    ctypes.memset(values.data_ptr(), 0, 16)
    assert values.tolist() == [0] * 4


def test_ok_declared_write():
    values = torch.empty(4, device="cuda")
    pytest_gpucheck.declare_access(writes=values)
    assert len(values.tolist()) == 4


def test_bug_address_only_compared():
    values = torch.empty(4, device="cuda")
    assert values.data_ptr() == values[:2].data_ptr()
    values.tolist()  # expect: uninitialized-read
