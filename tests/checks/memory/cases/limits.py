"""What the check cannot judge."""

import torch

source, early = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(early):
    source.add_(1)


def test_graph_captured_at_import():
    early.replay()


def test_too_large_for_trials():
    assert torch.empty(65 << 20, device="cuda").sum().shape == ()
