"""Operators that touch a part of a tensor which depends on values. Model-labelled."""

import torch
import torch.nn.functional as F


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def test_bug_embedding_table_updated_during_a_lookup():
    table, rows = torch.ones(8, 4, device="cuda"), torch.tensor([1, 2], device="cuda")
    with torch.cuda.stream(forked()):
        F.embedding(rows, table)  # earlier
    table.mul_(2)  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_whole_tensor_read_during_a_scatter():
    x, rows = torch.zeros(8, device="cuda"), torch.tensor([1, 2], device="cuda")
    with torch.cuda.stream(forked()):
        x.index_fill_(0, rows, 1)  # earlier
    x.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_indices_still_being_made():
    x = torch.zeros(8, device="cuda")
    with torch.cuda.stream(forked()):
        rows = torch.zeros(2, dtype=torch.long, device="cuda")  # earlier
    x.index_select(0, rows)  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_two_streams_scatter_to_their_own_rows():
    x = torch.zeros(8, device="cuda")
    low, high = torch.tensor([0, 1], device="cuda"), torch.tensor([6, 7], device="cuda")
    with torch.cuda.stream(forked()):
        x.index_fill_(0, low, 1)
    x.index_fill_(0, high, 2)
    torch.cuda.synchronize()


def test_ok_gather_beside_a_write_to_a_slice():
    x, low = torch.zeros(8, device="cuda"), torch.tensor([0, 1], device="cuda")
    with torch.cuda.stream(forked()):
        x[4:].fill_(1)
    x[low]
    torch.cuda.synchronize()


def test_ok_no_indices_touch_nothing():
    x, none = torch.zeros(8, device="cuda"), torch.zeros(0, dtype=torch.long, device="cuda")
    with torch.cuda.stream(forked()):
        x.fill_(1)
    x.index_select(0, none)
    torch.cuda.synchronize()
