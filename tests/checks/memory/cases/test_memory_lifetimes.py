"""More ways in which a graph's memory is lost or overwritten, and their correct twins. Model-labelled."""

import pytest
import torch
from torch import nn


def full(value, size=8):
    return torch.full((size,), float(value), device="cuda")


def capture(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = function()
    return graph, result


@pytest.fixture(scope="module")
def graphs():
    return {}


@pytest.fixture
def inputs():
    return full(2), torch.ones(8).pin_memory()


def test_ok_captures_for_later_tests(graphs, inputs):
    kept = full(3), torch.ones(8).pin_memory()
    graphs["device"] = capture(lambda: inputs[0] + 1)
    graphs["pinned"] = capture(lambda: inputs[1].to("cuda", non_blocking=True))
    graphs["kept"] = *capture(lambda: kept[0] + kept[1].to("cuda", non_blocking=True)), kept


@pytest.mark.parametrize("name", ["device", "pinned"])
def test_bug_input_went_with_the_fixture_of_an_earlier_test(graphs, name):
    graphs[name][0].replay()  # expect: stale-graph


def test_ok_graph_of_an_earlier_test(graphs):
    graph, result, _ = graphs["kept"]
    graph.replay()
    assert result.tolist() == [4] * 8


def test_bug_state_rebound_inside_the_capture():
    state, graph = full(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        state = state + 1
    graph.replay()  # expect: stale-graph


def test_bug_input_moved_by_resize():
    source = full(1)
    graph, _ = capture(source.sum)
    source.resize_(1024).fill_(1)
    graph.replay()  # expect: stale-graph


def test_ok_freed_tensor_gave_only_its_shape():
    template = [full(1)]
    graph, ones = capture(lambda: torch.ones_like(template[0]))
    template.clear()
    graph.replay()
    assert ones.sum().item() == 8


def test_ok_download_made_by_the_capture_is_dropped():
    source = full(1)
    graph, downloaded = capture(lambda: source.to("cpu", non_blocking=True))
    del downloaded
    graph.replay()
    torch.cuda.synchronize()


def test_ok_freed_block_stays_in_the_pool_of_a_live_graph():
    source = full(1)
    first, hidden = capture(lambda: [source + 1])
    second, output = capture(lambda: hidden[0] * 3)
    hidden.clear()
    first.replay()
    second.replay()
    assert output.tolist() == [6] * 8


def three_graphs():
    pool, source = torch.cuda.graph_pool_handle(), full(1)
    other, unused = capture(lambda: (source + 5).square(), pool)
    first, hidden = capture(lambda: source * 2, pool)
    second, output = capture(lambda: hidden + 1, pool)
    return other, first, second, hidden, output, (source, unused)


def test_bug_link_between_graphs_overwritten_by_a_third():
    other, first, second, *kept = three_graphs()
    first.replay()
    other.replay()
    second.replay()  # expect: stale-graph


def test_ok_overwritten_link_is_written_again():
    other, first, second, hidden, output, kept = three_graphs()
    first.replay()
    other.replay()
    hidden.fill_(4)
    second.replay()
    assert output.tolist() == [5] * 8


def test_ok_graphed_callables():
    layers = [nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).cuda() for _ in range(2)]
    batch = torch.rand(2, 4, device="cuda")
    samples = (batch.clone(),), (batch.clone().requires_grad_(),)
    first, second = torch.cuda.make_graphed_callables(tuple(layers), samples)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = second(first(batch)).square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True)


def test_ok_graph_trees_manage_their_own_pool():
    layer, batch = nn.Linear(4, 4, device="cuda"), torch.ones(2, 4, device="cuda")
    step = torch.compile(lambda x: layer(x).relu().sum(), mode="reduce-overhead")
    for _ in range(4):
        layer.zero_grad()
        step(batch).backward()
        assert layer.bias.grad.isfinite().all()
    torch._dynamo.reset()
