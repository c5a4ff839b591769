"""Tests that fail by themselves, and others that look at the check from inside a run."""

import math
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn


class Norm(nn.Module):
    def forward(self, x):
        return x / x.sum(-1, keepdim=True)


class Length(nn.Module):
    def forward(self, x):
        return x.pow(2).sum(-1).sqrt()


def test_looks_for_nan_and_finds_it():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(Norm()))
    output = model(torch.tensor([[1.0, 3.0], [-1.0, -2.0]]))
    assert not output.isnan().any()


def test_backward_names_the_module():
    model = nn.Sequential(nn.Identity(), Length())
    model(torch.zeros(2, requires_grad=True)).backward()


def test_fails_for_another_reason():
    assert (torch.zeros(1) / 0).isnan().all()
    raise KeyError("unrelated")


def test_opaque_input():
    (torch.tensor([[3e38, 3e38]]).to_mkldnn() * 2).to_dense()


@pytest.mark.gpucheck_ignore("nan", reason="known")
def test_switched_off_by_marker():
    torch.zeros(1) / 0


@pytest.mark.gpucheck_ignore("nan", reason="the signal may come before the repair")
def test_ctrl_c_is_not_swallowed():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    for _ in range(10):
        timer = threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(20_000):
                (torch.zeros(1) / 0).nan_to_num()


def test_fused_fast_path_stays_on():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.ones(1, 2, 8))
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def test_no_tensor_is_kept():
    result = torch.zeros(4) / 0
    storage = torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
    result.isnan()
    del result
    assert storage.expired()


@pytest.mark.gpucheck_ignore("nan", reason="torch 2.11 casts Inf to NaN in float8_e4m3fn")
@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "complex64"]
)
def test_scan_agrees_with_torch_on_random_views(dtype):
    from pytest_gpucheck.checks.numerics.births.native import operands_in

    choose = random.Random(0)
    for _ in range(100):
        numbers = [
            choose.choice([math.nan, math.inf, -math.inf])
            if choose.random() < 0.02
            else choose.uniform(-9, 9)
            for _ in range(240)
        ]
        view = (
            torch.tensor(numbers).to(getattr(torch, dtype)).view(4, 6, 10).permute(choose.sample(range(3), 3))
        )
        view = view[tuple(slice(choose.randrange(3), None, choose.randint(1, 2)) for _ in range(3))]
        view = view[:1].expand(3, -1, -1) if choose.random() < 0.3 else view
        wide = view.real.double() if view.is_complex() else view.double()
        [operand] = operands_in(view)
        assert operand.kinds == wide.isnan().any() + 2 * wide.isposinf().any() + 4 * wide.isneginf().any()
        np.testing.assert_array_equal(operand.values().real, wide.numpy())


def test_filled_through_a_mask():
    values = torch.empty(4).masked_fill_(torch.ones(4, dtype=torch.bool), 0)
    values / values
