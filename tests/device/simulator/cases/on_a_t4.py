"""Runs on three T4s that have 16 TiB each."""

import pytest
import torch


def test_properties():
    assert torch.cuda.device_count() == 3 and torch.cuda.mem_get_info(2)[1] == 16 << 40
    assert torch.cuda.get_device_capability() == (7, 5) and "T4" in torch.cuda.get_device_name()
    assert not torch.cuda.is_bf16_supported(including_emulation=False)


def test_attention_kernels():
    kernels, query = torch.backends.cuda, torch.ones(1, 1, 8, 64, device="cuda")
    half, brain = (
        kernels.SDPAParams(*[x] * 3, None, 0, False, False) for x in (query.half(), query.bfloat16())
    )
    assert kernels.can_use_efficient_attention(half) and not kernels.can_use_efficient_attention(brain)
    assert not kernels.can_use_flash_attention(half)


@pytest.mark.parametrize("make", [torch.empty_like, torch.sin])
def test_larger_than_the_host(make):
    make(torch.ones(1, device="cuda").expand(2 << 40))
