import pytest
import torch


def test_finished_capture():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    graph.replay()


def test_capture_that_an_error_ends():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.add_(1).view(3)


@pytest.fixture
def begun_behind_torchs_back():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch._C._CUDAGraph.capture_begin(graph)
        yield x
        torch._C._CUDAGraph.capture_end(graph)


def test_unseen_capture(begun_behind_torchs_back):
    begun_behind_torchs_back.add_(1)


def test_culprit():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        x.add_(1).view(3)
        graph.capture_end()


def test_cuda_later():
    torch.ones(1, device="cuda").item()


def test_cpu_later():
    assert torch.ones(2).sum() == 2
