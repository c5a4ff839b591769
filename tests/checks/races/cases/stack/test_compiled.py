"""Compiled functions. Model-labelled."""

import pytest
import torch


def test_bug_compiled_result_read_on_another_stream():
    """A compiled function runs on the stream that is current when it is called."""
    scale = torch.compile(lambda x: x * 2 + 1, backend="aot_eager")  # earlier
    values, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        scaled = scale(values)
    scaled.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_function_is_really_compiled():
    """Checking must not switch compilation off."""
    graphs = []
    scale = torch.compile(lambda x: x * 3, backend=lambda graph, inputs: graphs.append(graph) or graph)
    scale(torch.ones(8, device="cuda"))
    assert len(graphs) == 1


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def test_bug_inductor_kernel_races_with_its_neighbours():
    def update(source, target):  # earlier
        target.add_(source)
        return source.sin()

    compiled, source, target = (
        torch.compile(update),
        torch.ones(8, device="cuda"),
        torch.ones(8, device="cuda"),
    )
    compiled(source, target)
    with torch.cuda.stream(forked()):
        result = compiled(source, target)
    source.sum()
    target.sum()  # expect: stream-race
    result.sum()  # expect: stream-race
    torch.cuda.synchronize()


def overlapped(x, side, joins):  # earlier
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = x * 2
    if joins:
        torch.cuda.current_stream().wait_stream(side)
    return y


def test_bug_stream_inside_a_compiled_function_is_not_joined():
    x = torch.ones(8, device="cuda")
    y = torch.compile(overlapped)(x, torch.cuda.Stream(), False)
    y.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_stream_inside_a_compiled_function_is_joined():
    x = torch.ones(8, device="cuda")
    torch.compile(overlapped)(x, torch.cuda.Stream(), True).sum()


@pytest.mark.parametrize("use", [lambda x: x.cpu().numpy() + 1, lambda x: (torch.cuda.Stream(), x + 1)[1]])
def test_ok_wrapped_functions_cause_no_graph_break(use):
    torch.compile(use, backend="eager", fullgraph=True)(torch.ones(8, device="cuda"))


def test_ok_pinned_array_is_compiled():
    array = torch.ones(4, pin_memory=True).numpy()
    double = torch.compile(lambda array: torch.from_numpy(array) * 2, backend="eager", fullgraph=True)
    assert double(array).tolist() == [2] * 4


def test_ok_addresses_are_compared_in_a_compiled_function():
    x = torch.ones(4, device="cuda")
    torch.compile(lambda x, y: x + 1 if x.data_ptr() == y.data_ptr() else x, backend="eager")(x, x)
