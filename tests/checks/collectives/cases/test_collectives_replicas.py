"""DDP's replicas drift apart, though every collective matches. Model-labelled."""

import contextlib

import torch
import torch.distributed as dist
from ranks import launch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


def batch(rank):
    return torch.full((2 + rank, 4), 1.0 + rank, device="cuda")


def agree(weight):
    weights = [torch.zeros_like(weight) for _ in range(2)]
    dist.all_gather(weights, weight.detach())
    return torch.equal(*weights)


def scale_by_tokens(rank, of_all_ranks):
    model, tokens = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False, device="cuda")), batch(rank)
    optimizer, count = torch.optim.SGD(model.parameters(), lr=0.1), torch.tensor(len(tokens), device="cuda")
    if of_all_ranks:
        dist.all_reduce(count)
    model(tokens).sum().backward()
    model.module.weight.grad /= count
    optimizer.step()  # expect: replica-drift
    assert agree(model.module.weight) == of_all_ranks


def test_bug_reduced_gradient_scaled_by_a_local_count():
    """The gradients were equal after the reduction, and each rank then divides by its own number."""
    launch(scale_by_tokens, of_all_ranks=False)


def test_ok_reduced_gradient_scaled_by_the_total():
    """Both ranks divide by five."""
    launch(scale_by_tokens, of_all_ranks=True)


def accumulate(rank, batches):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False, device="cuda"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(1, batches + 1):
        with model.no_sync() if number % 4 else contextlib.nullcontext():
            model(batch(rank)).sum().backward()
    optimizer.step()  # expect: replica-drift
    assert agree(model.module.weight) == (batches == 4)


def test_bug_last_step_of_an_epoch_is_never_reduced():
    """Only each fourth batch is reduced, and the epoch ends after three."""
    launch(accumulate, batches=3)


def test_ok_accumulation_ends_with_a_reduction():
    """The fourth batch reduces the sum of all four."""
    launch(accumulate, batches=4)


def unfreeze(rank, wraps_again):
    layer = torch.nn.Linear(4, 1, device="cuda")
    layer.weight.requires_grad = False
    model = DistributedDataParallel(layer)
    layer.weight.requires_grad = True
    if wraps_again:
        model = DistributedDataParallel(layer)
    model(batch(rank)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()  # expect: replica-drift
    assert agree(layer.weight) == wraps_again


def test_bug_weight_unfrozen_after_wrapping():
    """DDP reduces only the parameters that needed a gradient when it was made."""
    launch(unfreeze, wraps_again=False)


def test_ok_wrapped_again_after_unfreezing():
    """The second wrapper reduces the weight too."""
    launch(unfreeze, wraps_again=True)


def step_a_shard(rank):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).cuda()
    model = DistributedDataParallel(layers)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    model(batch(rank)).sum().backward()
    optimizer.step()
    assert [agree(weight) for weight in model.parameters()] == [True] * 4


def test_ok_each_rank_steps_its_shard():
    """The weights differ after the inner optimizer's step, and agree after the outer one's."""
    launch(step_a_shard)


def keep_a_local_expert(rank):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1, bias=False)).cuda()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layers, ["1.weight"])
    model = DistributedDataParallel(layers)
    model(batch(rank)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert agree(layers[0].weight) and not agree(layers[1].weight)


def test_ok_weights_that_ddp_ignores():
    """Each rank has an expert of its own."""
    launch(keep_a_local_expert)
