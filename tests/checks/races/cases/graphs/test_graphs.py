"""Capture and replay of CUDA graphs. Model-labelled."""

import pytest
import torch


def captured_doubling():
    source, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source * 2
    return graph, source, result


def test_bug_input_refilled_during_replay():
    """The replay on the side stream may still be reading its static input."""
    graph, source, result = captured_doubling()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        graph.replay()  # earlier
    source.fill_(3)  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_refill_then_replay():
    """Capture runs nothing, so its own stream takes part in no race."""
    graph, source, result = captured_doubling()
    for value in (2, 3):
        source.fill_(value)
        graph.replay()
        assert result.sum().item() == 16 * value


def test_bug_result_read_before_the_replay_ends():
    graph, source, result = captured_doubling()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.replay()  # earlier
    result.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_replays_of_one_graph_follow_each_other():
    graph, source, result = captured_doubling()
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()


def test_bug_branches_of_one_graph_race():
    x, graph, side = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)  # earlier
        x.mul_(2)  # expect: stream-race
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()


def test_ok_graph_forks_and_joins():
    x, graph, side = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = (x + 1) * 2
        torch.cuda.current_stream().wait_stream(side)
        x.add_(y)
    graph.replay()
    assert x.sum().item() == 40


@pytest.fixture(scope="module")
def captured_once():
    return captured_doubling()


def test_ok_first_user_of_a_shared_graph(captured_once):
    captured_once[0].replay()


def test_bug_graph_captured_in_an_earlier_test(captured_once):
    graph, source, result = captured_once
    with torch.cuda.stream(torch.cuda.Stream()):
        source.fill_(2)  # earlier
    graph.replay()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_graphed_callable_trains():
    layer, x = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    graphed = torch.cuda.make_graphed_callables(layer, (x.clone(),))
    for _ in range(2):
        graphed(x).sum().backward()
