import pytest
import torch

from pytest_gpucheck.device import simulator


@pytest.fixture
def synchronised():
    yield
    torch.cuda.synchronize()


@pytest.fixture
def batch():
    return torch.ones(2, device="cuda")


def test_before():
    with pytest.raises(RuntimeError):
        torch.ones(1, device="cuda:7")


def test_culprit(batch, synchronised):
    simulator.set_sticky_error("device-side assert triggered")
    with pytest.raises(RuntimeError):
        batch.sum().item()


def test_cuda_later():
    torch.ones(1, device="cuda").item()


def test_cuda_in_a_fixture_later(batch):
    pass


@pytest.mark.xfail(strict=True)
def test_cuda_later_that_xfails():
    torch.cuda.synchronize()


def test_cpu_later(synchronised):
    assert torch.ones(2).sum() == 2


def test_cpu_later_that_fails():
    assert torch.ones(2).sum() == 3
