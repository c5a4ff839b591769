"""A compiled region is one call, and compiles as it does without the check. Model-labelled."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn


def past_the_dispatcher(graph, inputs):
    """Like Inductor's kernels, what this backend runs is invisible to observers."""

    def run(*arguments):
        torch.autograd._enable_record_function(False)
        try:
            return graph(*arguments)
        finally:
            torch.autograd._enable_record_function(True)

    return run


def test_bug_nan_leaves_a_compiled_region():
    def normalise(x): return x / x.sum()  # expect: nan  # fmt: skip  # noqa: E704

    torch.compile(normalise, backend=past_the_dispatcher)(torch.zeros(2))


def test_bug_gradient_of_a_compiled_region():
    def length(x): return x.pow(2).sum().sqrt()  # expect: nan  # fmt: skip  # noqa: E704

    torch.compile(length, backend="aot_eager")(torch.zeros(2, requires_grad=True)).backward()


def test_ok_masks_and_repairs_in_a_compiled_region():
    @torch.compile(backend=past_the_dispatcher)
    def tidy(ratio, scores):
        return ratio.nan_to_num(), scores.masked_fill(scores > 0, float("-inf"))

    tidy(torch.zeros(2) / 0, torch.ones(2))


@pytest.mark.filterwarnings("error:.*global hooks")
def test_ok_graphs_are_recorded():
    graphs = []

    def backend(graph, inputs):
        graphs.append(
            [
                (node.op, str(node.target).partition(" at 0x")[0])
                for node in graph.graph.nodes
                if node.op != "placeholder"
            ]
        )
        return graph

    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0), nn.Linear(2, 1))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        with torch.enable_grad(), torch.autocast("cpu"):
            compiled(torch.ones(2)).sum().backward()
        optimizer.step()
    Path(os.environ["GRAPHS"]).write_text(repr(graphs))
