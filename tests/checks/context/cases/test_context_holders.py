"""Who holds device memory after a test: globals of many kinds, fixtures, pytest itself. Model-labelled."""

import gc
import logging
import threading
from unittest import mock

import pytest
import torch
from torch import nn

HISTORY, REGISTRY, PER_THREAD = [], {}, threading.local()


def test_bug_loss_history_keeps_the_graph():
    weight = torch.ones(1, device="cuda", requires_grad=True)
    hidden = weight.expand(1024, 1024).exp()  # expect: memory-leak
    HISTORY.append(hidden.sum())


def remember(batch, seen=[]):
    seen.append(batch)


def test_bug_mutable_default_argument():
    remember(torch.ones(1 << 19).cuda())  # expect: memory-leak


def test_bug_thread_local_scratch_space():
    PER_THREAD.scratch = torch.empty(1 << 19, device="cuda")  # expect: memory-leak


def test_bug_saved_exception_keeps_its_frames():
    def fail():
        batch = torch.ones(1 << 19, device="cuda")  # expect: memory-leak
        raise ValueError(len(batch))

    try:
        fail()
    except ValueError as error:
        REGISTRY["last_error"] = error


def test_bug_many_small_blocks():
    REGISTRY["pieces"] = [torch.ones(1 << 14, device="cuda:0") for _ in range(32)]  # expect: memory-leak


def test_bug_replacing_old_memory_with_new():
    """The total stays the same."""
    REGISTRY["pieces"] = torch.ones(1 << 19, device="cuda")  # expect: memory-leak


@pytest.fixture
def registered_model():
    REGISTRY["model"] = model = nn.Linear(1024, 512, bias=False, device="cuda")  # expect: memory-leak
    return model


def test_bug_function_fixture_registers_its_model(registered_model):
    assert registered_model.weight.is_cuda


def test_bug_hook_in_torchs_own_table():
    statistics = torch.zeros(1 << 19, device="cuda")  # expect: memory-leak
    nn.modules.module.register_module_buffer_registration_hook(lambda *_: None if statistics.ndim else 0)


@pytest.fixture
def model_and_optimizer():
    model = nn.Linear(1024, 512, device="cuda")
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.fixture(scope="module")
def shared_model():
    return nn.Linear(1024, 512, device="cuda")


@pytest.fixture(scope="module")
def collections():
    return []


@pytest.mark.parametrize("turn", range(4))
def test_ok_fixtures_are_discounted_with_no_collection(model_and_optimizer, shared_model, collections, turn):
    """One model is held by pytest alone, and the other gets new gradients in each test."""
    model, optimizer = model_and_optimizer
    shared_model.zero_grad()
    batch = torch.ones(2, 1024, device="cuda")
    (model(batch) + shared_model(batch)).sum().backward()
    optimizer.step()
    collections.append(gc.get_stats()[-1]["collections"])
    assert turn < 2 or collections[-1] == collections[1]  # The first may have set up a workspace.


@pytest.fixture(scope="module")
def tables():
    cache = {}
    return lambda size: cache.setdefault(size, torch.ones(size, device="cuda"))


def test_ok_module_factory_fills_its_cache(tables):
    assert tables(1 << 19).is_cuda


@pytest.fixture(scope="module")
def outputs():
    REGISTRY["outputs"] = []
    yield REGISTRY["outputs"]
    del REGISTRY["outputs"]


def test_ok_module_fixture_owns_a_graph(outputs):
    weight = torch.ones(1, device="cuda", requires_grad=True)
    outputs.append(weight.expand(1024, 1024).exp().sum())


@pytest.fixture(scope="module")
def warm_registry():
    REGISTRY["warm"] = torch.ones(1 << 19, device="cuda")


def test_ok_module_fixture_asked_for_during_the_test(request):
    request.getfixturevalue("warm_registry")


def test_ok_cleanups_run_before_the_verdict(monkeypatch, request):
    monkeypatch.setitem(REGISTRY, "patched", torch.ones(1 << 19, device="cuda"))
    REGISTRY["temporary"] = torch.ones(1 << 19, device="cuda")
    request.addfinalizer(lambda: REGISTRY.pop("temporary"))


def test_ok_logs_mocks_and_caught_errors_let_go(caplog):
    batch = torch.ones(1 << 19, device="cuda")
    logging.getLogger(__name__).warning("%.0s", [batch])
    mock.Mock()(batch)
    with pytest.raises(RuntimeError) as caught:
        batch.view(3, 5)
    assert caught.value


def test_ok_out_of_memory_is_not_sticky():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")


@pytest.fixture
def own_model():
    return nn.Linear(1024, 512, bias=False, device="cuda")  # expect: memory-leak


def test_bug_state_dict_keeps_a_function_fixtures_weights(own_model):
    REGISTRY["best"] = own_model.state_dict()


@pytest.fixture
def trained_model():
    return nn.Linear(1024, 512, bias=False, device="cuda")  # expect: memory-leak


def test_bug_loss_keeps_a_function_fixtures_weights(trained_model):
    HISTORY.append(loss := trained_model(torch.ones(2, 1024, device="cuda")).sum())
    loss.backward()
    trained_model.zero_grad()


@pytest.fixture
def own_weight():
    return torch.ones(1 << 19, device="cuda", requires_grad=True)


def test_bug_gradient_of_a_function_fixture_is_kept(own_weight):
    own_weight.grad = torch.ones_like(own_weight)  # expect: memory-leak
    REGISTRY["gradient"] = own_weight.grad


@pytest.fixture
def view_and_closure(own_weight):
    return torch.ones(1 << 19, device="cuda").view(-1, 2)[1:], lambda: own_weight


class TestHeldByPytestAlone:
    @pytest.mark.parametrize("turn", range(3))
    def test_ok_views_closures_and_attributes_need_no_collection(self, view_and_closure, collections, turn):
        self.batch = torch.ones(1 << 19, device="cuda")
        collections.append(gc.get_stats()[-1]["collections"])
        assert turn == 0 or collections[-1] == collections[-2]


CLIENTS, TENANTS = {}, torch.nn.ModuleDict()


def test_bug_cache_whose_keys_are_data():
    CLIENTS["secret".upper()] = {4711: torch.zeros(1 << 20, device="cuda")}  # expect: memory-leak


def test_bug_modules_whose_keys_are_data():
    TENANTS["secret".upper()] = torch.nn.Linear(1024, 1024, device="cuda")  # expect: memory-leak
