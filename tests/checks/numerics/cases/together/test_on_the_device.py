"""One bug for each check that watches tensors, and some for two at once. Model-labelled."""

import pytest
import torch
from torch import nn

KEPT = []


def test_bug_race_between_screened_operators():
    """Reading each result back would order the two streams, if the read counted as a wait."""
    with torch.cuda.stream(torch.cuda.Stream()):
        zeros = torch.zeros(8, device="cuda")  # earlier
    zeros / 0  # expect: nan  # expect: stream-race


@pytest.mark.gpucheck_watch("output:*", "max_gt", param=2)
def test_bug_race_on_a_watched_output():
    with torch.cuda.stream(torch.cuda.Stream()):
        output = nn.Tanh()(torch.ones(8, device="cuda"))  # earlier
    output.sum()  # expect: stream-race


def test_bug_block_is_reused_while_it_is_read():
    side = torch.cuda.Stream()
    batch = torch.ones(1024, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        batch.sum()  # earlier
    del batch  # expect: reuse-race
    torch.zeros(1024, device="cuda")


def test_bug_leak_in_a_test_that_overflows():
    KEPT.append(torch.ones(1 << 19, device="cuda"))  # expect: memory-leak
    torch.full((2,), 7e4, device="cuda").half()  # expect: overflow


def test_bug_gradient_on_the_devices_own_thread():
    x = torch.zeros(2, device="cuda", requires_grad=True)
    root = x.sqrt()  # expect: overflow
    root.sum().backward()


def test_bug_nan_is_one_finding_on_both_sides_of_a_copy():
    ratio = torch.zeros(2, device="cuda").div(0)  # expect: nan
    ratio.cpu().mul(2).to("cuda:0")


def test_ok_masks_repairs_and_no_synchronisation():
    scores = torch.ones(4, 4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        (scores + scores.tril().log()).softmax(-1)
        (scores / 0).nan_to_num()
    finally:
        torch.cuda.set_sync_debug_mode(0)
