import copy

import pytest
import torch
from torch import cuda, nn
from torch.testing import assert_close


def test_capture_computes_nothing_and_replay_uses_the_same_memory():
    counter, graph = torch.zeros(4, device="cuda"), cuda.CUDAGraph()
    with cuda.graph(graph):
        assert cuda.is_current_stream_capturing()
        counter += 1
        result = counter[:2] * 10
    assert not cuda.is_current_stream_capturing()
    assert counter.tolist() == [0] * 4 and result.tolist() != [10, 10]
    for step in (1, 2):
        graph.replay()
        assert result.tolist() == [10 * step] * 2


def test_host_scalars_are_frozen_and_pinned_inputs_are_not():
    scale, staged, graph = torch.tensor(2.0), torch.ones(2).pin_memory(), cuda.CUDAGraph()
    with cuda.graph(graph):
        result = staged.cuda(non_blocking=True) * scale
    scale.fill_(100)
    staged.fill_(3)
    graph.replay()
    assert result.tolist() == [6, 6]


def test_each_replay_draws_what_eager_code_would():
    graph = cuda.CUDAGraph()
    torch.manual_seed(0)
    expected = [torch.rand(4, device="cuda").tolist() for _ in range(2)]
    torch.manual_seed(0)
    with cuda.graph(graph):
        drawn = torch.rand(4, device="cuda")
    assert [graph.replay() or drawn.tolist() for _ in range(2)] == expected


def test_temporaries_stay_in_the_graph_s_pool():
    x, graph = torch.ones(256, device="cuda"), cuda.CUDAGraph()
    with cuda.graph(graph):
        result = (x + 1).sum()
    cuda.empty_cache()
    with cuda.stream(cuda.graph.default_capture_stream):
        bystander = torch.zeros(256, device="cuda")
    cuda.synchronize()
    graph.replay()
    assert result.item() == 512 and not bystander.any()


def test_whole_training_step():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1)).cuda()
    twin, x = copy.deepcopy(model), torch.randn(8, 4, device="cuda")
    optimizers = {m: torch.optim.Adam(m.parameters(), lr=0.1, capturable=True) for m in (model, twin)}

    def step(m):
        optimizers[m].zero_grad()
        m(x).square().mean().backward()
        optimizers[m].step()

    step(model)
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        step(model)
    for _ in range(3):
        graph.replay()
    for _ in range(4):
        step(twin)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
def test_graphed_callable():
    model = nn.Linear(4, 2).cuda()
    twin, x = copy.deepcopy(model), torch.randn(3, 4, device="cuda")
    graphed = cuda.make_graphed_callables(model, (torch.zeros_like(x),))
    for m in (graphed, twin):
        m(x).square().sum().backward()
    assert_close(model.weight.grad, twin.weight.grad)


@pytest.mark.parametrize("joined", [True, False])
def test_side_stream_must_rejoin(joined):
    x, side, main, graph = torch.zeros(2, device="cuda"), cuda.Stream(), cuda.Stream(), cuda.CUDAGraph()
    with cuda.stream(main):
        graph.capture_begin()
        side.wait_stream(main)
        with cuda.stream(side):
            x += 1
        if not joined:
            with pytest.raises(torch.AcceleratorError, match="unjoined work"):
                graph.capture_end()
            return
        main.wait_stream(side)
        graph.capture_end()
    graph.replay()
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.nonzero, lambda _: cuda.synchronize()])
def test_waiting_spoils_a_capture(wait):
    x, graph = torch.ones(1, device="cuda"), cuda.CUDAGraph()
    with cuda.stream(cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(torch.AcceleratorError, match="not permitted when stream is capturing"):
            wait(x)
        with pytest.raises(torch.AcceleratorError, match="previous error during capture"):
            graph.capture_end()
    assert x.item() == 1


def test_misuse():
    with pytest.raises(RuntimeError, match="non-default stream"):
        cuda.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match="without a preceding"):
        cuda.CUDAGraph().replay()
    with pytest.warns(UserWarning, match="CUDA Graph is empty"), cuda.graph(cuda.CUDAGraph()):
        pass


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="not in this torch")
def test_device_neutral_graph():
    x, graph = torch.zeros(2, device="cuda"), torch.accelerator.Graph()
    with torch.Stream(), graph:
        x += 1
    graph.replay()
    assert x.tolist() == [1, 1]


def upload_from_pageable(x):
    x.copy_(torch.ones(1), non_blocking=True)


def wait_for_uncaptured_work(x):
    cuda.current_stream().wait_stream(cuda.Stream())


def join_the_default_stream(x):
    cuda.default_stream().wait_stream(cuda.current_stream())


@pytest.mark.parametrize(
    ("action", "error", "spoils"),
    [
        (upload_from_pageable, "unless the CPU tensor is pinned", False),
        (torch.Tensor.cpu, "unless the CPU tensor is pinned", False),
        (lambda x: cuda.manual_seed(cuda.initial_seed() + 1), "only if new seed is the same", False),
        (lambda x: cuda.default_generators[0].get_offset(), "during CUDA graph capture", False),
        (wait_for_uncaptured_work, "dependency created on uncaptured work", True),
        (join_the_default_stream, "legacy stream depend on a capturing", True),
    ],
)
def test_what_a_capture_refuses(action, error, spoils):
    x, graph = torch.ones(1, device="cuda"), cuda.CUDAGraph()
    with cuda.stream(cuda.Stream()):
        graph.capture_begin()
        x.add_(1)
        cuda.manual_seed(cuda.initial_seed())
        with pytest.raises(RuntimeError, match=error):
            action(x)
        if spoils:
            with pytest.raises(torch.AcceleratorError, match="previous error during capture"):
                graph.capture_end()
        else:
            graph.capture_end()
    assert x.item() == 1
