"""The tests that `benchmarks/races.py` times. The first round of each counts its operators."""

import contextlib
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

if os.environ.get("SANITIZER"):
    import torch.cuda._sanitizer

    torch.cuda._sanitizer.enable_cuda_sanitizer()


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def tiny():
    x = torch.ones(16, device="cuda")

    def step():
        for _ in range(25):
            x.copy_((x * 2 + x).relu())

    return step, 20


def transformer():
    torch.backends.cuda.enable_mem_efficient_sdp(False)  # nullcuda has no fused attention.
    layers = [torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.ones(4, 16, 64, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, 6


@pytest.fixture(scope="module", params=[tiny, transformer])
def workload(request):
    return request.param()


@pytest.mark.parametrize("turn", range(int(os.environ["ROUNDS"]) + 1))
@pytest.mark.parametrize("streams", ["one", "two in turn", "two at once"])
def test_steps(workload, streams, turn, record_property):
    """Two streams take the steps in turn, so both use every lasting tensor. At once, they also overlap."""
    step, steps = workload
    used = [torch.cuda.current_stream(), torch.cuda.Stream()][: 1 if streams == "one" else 2]
    with contextlib.nullcontext() if turn else Counting() as counting:
        for index in range(steps):
            stream = used[index % len(used)]
            if streams != "one":
                stream.wait_stream(previous := used[(index - 1) % 2])
            if streams == "two at once":
                with torch.cuda.stream(previous):
                    torch.zeros(1, device="cuda")
            with torch.cuda.stream(stream):
                step()
    torch.cuda.synchronize()
    if counting:
        record_property("operators", counting.count)
