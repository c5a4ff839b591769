"""The tests that `benchmarks/numerics.py` and `benchmarks/context.py` time."""

import contextlib
import os

import pytest
import torch
from torch import nn

DEVICE, TURNS = os.environ["DEVICE"], range(int(os.environ["ROUNDS"]) + 1)
torch.backends.cuda.enable_mem_efficient_sdp(False)  # nullcuda has no fused attention.


def mlp(width=64):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width, device=DEVICE), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(32, width, device=DEVICE), {}


def transformer(width=64):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, device=DEVICE)
    causal = {"mask": nn.Transformer.generate_square_subsequent_mask(32, DEVICE), "is_causal": True}
    return nn.TransformerEncoder(layer, 2), torch.randn(4, 32, width, device=DEVICE), causal


class Trainer:
    def __init__(self, make, **options):
        self.model, self.batch, self.arguments = make(**options)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.batch, **self.arguments).square().mean().backward()
        self.optimizer.step()


@pytest.fixture(scope="module", params=[mlp, transformer])
def trainer(request):
    return Trainer(request.param)


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize("turn", TURNS)
def test_ten_steps(trainer, turn):
    with torch.autograd.detect_anomaly() if os.environ.get("ANOMALY") else contextlib.nullcontext():
        for _ in range(10):
            trainer.step()


# Wide enough for weights and gradients to pass the threshold of memory-leak, so that it seeks their owner.
WIDE = {mlp: 512, transformer: 128}


@pytest.fixture(scope="module")
def shared():
    return {make: Trainer(make, width=width) for make, width in WIDE.items()}


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("owner", ["test", "function fixture", "module fixture"])
@pytest.mark.parametrize("make", [mlp, transformer])
def test_one_step(make, owner, turn, shared, own):
    (own or (shared[make] if owner == "module fixture" else Trainer(make, width=WIDE[make]))).step()


@pytest.fixture
def own(make, owner):
    return Trainer(make, width=WIDE[make]) if owner == "function fixture" else None
