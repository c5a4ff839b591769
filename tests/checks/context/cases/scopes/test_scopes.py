"""What belongs to a test, and what to a class, a wider fixture or an import."""

import unittest

import pytest
import torch
from torch import nn

KEPT = []


def test_cuda_is_not_initialised_for_us():
    torch.ones(2).sum()


def test_cuda_is_still_not_initialised():
    assert not torch.cuda.is_initialized()


def test_imports_a_module_that_changes_a_setting():
    import imported_late  # noqa: F401


@pytest.fixture(scope="session")
def never_undone():
    torch.backends.cuda.enable_cudnn_sdp(False)


def test_uses_a_fixture_that_never_cleans_up(never_undone):
    pass


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.model = nn.Linear(1024, 1024, device="cuda")
        torch.set_default_dtype(torch.float64)

    @classmethod
    def tearDownClass(cls):
        torch.set_default_dtype(torch.float32)

    def setUp(self):
        self.batch = torch.ones(1024, 1024, device="cuda", dtype=torch.float32)
        torch.set_grad_enabled(True)

    def test_class_owns_the_gradients(self):
        self.model(self.batch[:1]).sum().backward()

    def test_cleanup_restores(self):
        self.addCleanup(torch.set_grad_enabled, True)
        torch.set_grad_enabled(False)


class TestPlainClass:
    def setup_method(self):
        self.batch = torch.ones(1 << 19, device="cuda")

    def test_pytest_holds_the_instance(self):
        assert self.batch.is_cuda


@pytest.mark.gpucheck_ignore("memory-leak", reason="a deliberate cache")
def test_marked_cache():
    KEPT.append(torch.ones(1 << 19, device="cuda"))


def test_mocks_of_torch_do_not_reach_us(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 5)


def test_fails_before_it_restores():
    KEPT.append(torch.ones(1 << 19, device="cuda"))
    torch.backends.cudnn.benchmark = True
    raise ValueError
    torch.backends.cudnn.benchmark = False


def test_inherits_the_leak():
    assert torch.backends.cudnn.benchmark
