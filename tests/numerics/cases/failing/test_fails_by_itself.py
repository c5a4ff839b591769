"""Tests that fail without the plugin too, and others whose reports are compared whole."""

import os
import signal
import threading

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


def test_sparse_input():
    torch.tensor([[3e38, 3e38]]).to_sparse() @ torch.ones(2, 1)


@pytest.mark.gpucheck_ignore("nan", reason="known")
def test_switched_off_by_marker():
    torch.zeros(1) / 0


@pytest.mark.gpucheck_ignore("nan", reason="the signal may come before the repair")
def test_ctrl_c_is_not_swallowed():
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
