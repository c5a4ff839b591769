"""Run with `pytest --gpucheck`. It needs nvcc: pip install 'pytest-gpucheck[nvcc]'."""

from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load


@pytest.fixture(scope="module")
def block_sum():
    load("block_sum", [str(Path(__file__).with_name("block_sum.cu"))], is_python_module=False)
    return torch.ops.block_sum


def test_bug_sum_starts_before_the_row_is_loaded(block_sum):
    rows = torch.ones(4, 64, device="cuda")
    assert block_sum.racy(rows).shape == (4,)


def test_ok_sum_waits_for_the_row(block_sum):
    rows = torch.ones(4, 64, device="cuda")
    assert block_sum.fixed(rows).tolist() == [64] * 4
