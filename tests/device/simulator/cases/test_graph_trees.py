"""Inductor's graph trees run on the simulator's pools, and give no check anything to report."""

import pytest
import torch
from torch import nn


@pytest.fixture(autouse=True)
def fresh_trees():
    yield
    torch._dynamo.reset()


def graphs_recorded():
    from torch._inductor.cudagraph_trees import get_manager

    return get_manager(0, create_if_none_exists=False).new_graph_id().id


def test_output_of_an_earlier_step_is_gone():
    step = torch.compile(lambda batch: batch * 2 + 1, mode="reduce-overhead")
    batches = [torch.full((8,), float(value), device="cuda") for value in range(4)]
    with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
        torch.stack([step(batch) for batch in batches[:2]])
    assert [step(batch)[0].item() for batch in batches] == [1, 3, 5, 7]


def test_training_through_a_tree_with_two_branches():
    def forward(layer, batch, squares):
        hidden = layer(batch).relu()
        torch._dynamo.graph_break()
        return hidden.square().sum() if squares else (hidden * 3).sum()

    def train(function):
        torch.manual_seed(0)
        layer, losses = nn.Linear(4, 4, device="cuda"), []
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for number in range(8):
            optimizer.zero_grad()
            loss = function(layer, torch.rand(2, 4, device="cuda"), number >= 4)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    assert train(torch.compile(forward, mode="reduce-overhead")) == pytest.approx(train(forward), rel=1e-5)
    assert graphs_recorded() >= 5
