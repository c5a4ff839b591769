"""The tests that `benchmarks/simulator_step.py` times."""

import os

import pytest
import torch
from torch import nn

STEPS = 4


@pytest.fixture(scope="module", params=[(128, 8, 64), (512, 4, 128)])
def step(request):
    (width, batch, length), device = request.param, os.environ["DEVICE"]
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(2)]
    model, x = nn.Sequential(*layers).to(device), torch.randn(batch, length, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@pytest.mark.parametrize("turn", range(int(os.environ["ROUNDS"]) + 1))
def test_steps(step, turn, record_property):
    record_property("steps", STEPS)
    for _ in range(STEPS):
        assert step() > 0
