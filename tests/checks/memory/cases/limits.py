"""What the check cannot judge."""

import torch


def test_capture_that_goes_round_the_wrapper():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch._C._CUDAGraph.capture_begin(graph)
        torch._C._CUDAGraph.capture_end(graph)
    graph.replay()


def test_too_large_for_trials():
    assert torch.empty(65 << 20, device="cuda").sum().shape == ()
