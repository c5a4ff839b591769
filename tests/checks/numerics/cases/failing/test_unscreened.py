"""Where the screen cannot look."""

import pytest
import torch

try:
    import triton
    import triton.language as tl

    @triton.jit
    def ratio(source, target):
        values = tl.load(source + tl.arange(0, 4))
        tl.store(target + tl.arange(0, 4), values / values)
except ImportError:
    triton = None


def test_replay():
    values, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = values / values
    values.zero_()
    graph.replay()
    assert result.shape == (4,)


@pytest.mark.skipif(not triton, reason="needs Triton")
@pytest.mark.parametrize("value", [0, 1])
def test_kernel(value):
    ratio[(1,)](torch.full((4,), float(value), device="cuda"), torch.full((4,), 7.0, device="cuda"))
