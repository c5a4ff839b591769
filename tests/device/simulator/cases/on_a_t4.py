"""Runs on three T4s that have 16 TiB each."""

import pytest
import torch


def test_properties():
    assert torch.cuda.device_count() == 3 and torch.cuda.mem_get_info(2)[1] == 16 << 40
    assert torch.cuda.get_device_capability() == (7, 5) and "T4" in torch.cuda.get_device_name()
    assert not torch.cuda.is_bf16_supported(including_emulation=False)


@pytest.mark.parametrize("make", [torch.empty_like, torch.sin])
def test_larger_than_the_host(make):
    make(torch.ones(1, device="cuda").expand(2 << 40))
