"""Watchpoints as users set them. Those named `passes` must pass, and the others must fail."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        self.head = nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.backbone(x))


def train(model, steps=3, parameters=None, after_step=lambda step: None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.1)
    for step in range(steps):
        nn.MSELoss()(model(torch.arange(8.0).view(4, 2) * (step + 1)), torch.arange(4.0)[:, None]).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        after_step(step)


def seen(watchpoint):
    return [(hit.name, hit.iteration) for hit in watchpoint.hits]


@pytest.mark.gpucheck_watch("input:backbone.0", "max_gt", param=10)
def test_marker_hits():
    train(Net())


@pytest.mark.gpucheck_watch("grad:head.weight", "all_zero")
@pytest.mark.gpucheck_watch("param:*", "general_overflow")
def test_passes_with_markers_that_do_not_hit():
    train(Net())


@pytest.mark.gpucheck_watch("grad:*.bias", "too_large", abs_mean_gt=1)
def test_gradients_are_read_at_the_end_with_no_optimizer():
    (Net()(torch.ones(4, 2)).sum()).backward()


@pytest.mark.gpucheck_watch("param:haed.*", "has_nan")
def test_pattern_matches_nothing():
    train(Net())


@pytest.mark.gpucheck_watch("output:*", "max_gt", param=1e9)
def test_passes_but_nan_cannot_be_judged():
    nn.Identity()(torch.tensor([float("nan")]))


@pytest.mark.gpucheck_watch("grad:*", "has_nan")
def test_passes_but_there_is_no_gradient():
    Net()(torch.ones(4, 2))


def test_fixture_hits_and_is_removed(watchpoints):
    model = Net()
    watchpoint = watchpoints.add("param:head.weight", "change_too_large", abs_mean_update_ratio_gt=0)
    train(model, after_step=lambda step: step or watchpoints.remove(watchpoint.id))


def test_passes_frozen_backbone(watchpoints):
    model = Net()
    frozen = watchpoints.add("param:*.weight", "not_changed", module=model, fail=False)
    train(model, parameters=list(model.head.parameters()))
    assert seen(frozen) == [(f"backbone.{layer}.weight", step) for step in (1, 2, 3) for layer in (0, 1)]


def test_passes_added_and_removed_by_id(watchpoints):
    def after_step(step):
        if step == 0:
            watchpoints.add("output:head", "max_gt", param=-100, id=7, fail=False)
        if step == 2:
            watchpoints.remove(7)

    train(Net(), steps=5, after_step=after_step)
    assert [(hit.watchpoint_id, hit.iteration) for hit in watchpoints.hits] == [(7, 1), (7, 2)]
    with pytest.raises(pytest.UsageError, match="no watchpoint with id 7"):
        watchpoints.remove(7)


def test_passes_init_is_judged_once_and_buffers_each_step(watchpoints):
    init = watchpoints.add("param:*", "init", fail=False)
    counter = watchpoints.add("buffer:*.num_batches_tracked", "min_gt", param=1, fail=False)
    train(Net(), parameters=[torch.ones(1, requires_grad=True)])
    assert seen(init) == [("backbone.1.bias", 0)]
    assert [hit.actual for hit in counter.hits] == [2, 3]


def test_passes_manual_steps_and_names_below_a_module(watchpoints):
    model = Net()
    moved = watchpoints.add("param:0.bias", "change_too_large", module=model.backbone, fail=False)
    for factor in (1.0, 2.0, 1.01):
        model.backbone[0].bias.data *= factor
        watchpoints.step()
    assert seen(moved) == [("0.bias", 2)]
    assert moved.hits[0].actual == pytest.approx(1)


@pytest.mark.parametrize("fused", [False, True])
def test_passes_gradients_are_unscaled(watchpoints, fused):
    layer, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(layer.parameters(), fused=fused)
    bias = watchpoints.add("grad:bias", "max_gt", param=0, fail=False)
    scaler.scale(layer(torch.ones(3, 1)).sum()).backward()
    scaler.step(optimizer)
    assert [hit.actual for hit in bias.hits] == [3]


def test_passes_closures_and_optimizers_that_extend_others(watchpoints):
    class Logged(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    layer = nn.Linear(1, 1)
    torch.optim.SGD(layer.parameters())
    optimizer = Logged(layer.parameters())
    bias = watchpoints.add("grad:bias", "max_gt", param=0, fail=False)
    for _ in range(2):
        optimizer.step(lambda: layer(torch.ones(1)).sum().backward())
    assert [(hit.iteration, hit.actual) for hit in bias.hits] == [(0, 1), (1, 2)]


def test_passes_slots_checkpoints_and_copies(watchpoints):
    outputs = watchpoints.add("output:*", "too_large", max_gt=-1e9, fail=False)
    lstm = nn.LSTM(1, 1).bfloat16()
    checkpoint(lstm, torch.ones(1, 1).bfloat16(), use_reentrant=False)[0].sum().backward()
    assert [hit.slot for hit in outputs.hits] == [0, 1, 2]
    assert not copy.deepcopy(lstm)._forward_hooks


def test_passes_is_overflow_tells_overflow_from_a_mask(watchpoints):
    overflow = watchpoints.add("output:*", "is_overflow", fail=False)
    nn.Identity()(torch.tensor([float("-inf")]))
    assert not overflow.hits
    nn.Identity()(torch.tensor([7e4]).half())
    assert len(overflow.hits) == 1


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        (("param:*", "to_small"), {}, "Did you mean 'too_small'"),
        (("param:*", "too_small"), {"abs_mean_gt": 1}, "Did you mean 'abs_mean_lt'"),
        (("param:wieght", "has_nan"), {"module": nn.Linear(1, 1)}, "nearest names: param:weight"),
        (("param:*", "has_nan"), {"module": "model"}, "takes a torch.nn.Module"),
    ],
)
def test_passes_usage_errors(watchpoints, arguments, named, message):
    with pytest.raises(pytest.UsageError, match=message):
        watchpoints.add(*arguments, **named)


def test_passes_hooks_are_gone_in_other_tests():
    assert not nn.modules.module._global_forward_hooks
