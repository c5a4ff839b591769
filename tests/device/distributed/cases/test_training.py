"""Each way to train on several ranks gives the losses of one process on the CPU."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

STEPS, BATCH = 3, 8


def make_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(3)]
    return nn.Sequential(*blocks)


def train(model, device, rank=0, size=1):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01, foreach=False), []
    for batch in torch.randn(STEPS, BATCH, 8, generator=torch.Generator().manual_seed(1)):
        inputs = batch.chunk(size)[rank].to(device)
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def ddp(model, **options):
    return nn.parallel.DistributedDataParallel(model, **options)


def ddp_with_hook(model):
    wrapped = ddp(model, bucket_cap_mb=0.0005)
    wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
    return wrapped


def fsdp1(model, **options):
    policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.cuda.current_device(), **options
    )


def fsdp2(model, shape=None, **options):
    names = ("replicate", "shard") if shape else None
    mesh = init_device_mesh("cuda", shape or (dist.get_world_size(),), mesh_dim_names=names)
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh, **options)  # earlier
    return model


def tensor_parallel(model):
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for block in model:
        parallel.parallelize_module(
            block, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        )
    return model


WRAPPERS = {
    "ddp": ddp,
    "ddp-views": functools.partial(ddp, gradient_as_bucket_view=True, find_unused_parameters=True),
    "ddp-hook": ddp_with_hook,
    "ddp-gloo": lambda model: ddp(model, process_group=dist.new_group(backend="gloo")),
    "fsdp1": fsdp1,
    "fsdp1-prefetch": functools.partial(fsdp1, forward_prefetch=True, use_orig_params=True),
    "fsdp1-offload": functools.partial(fsdp1, cpu_offload=fsdp.CPUOffload(True)),
    "fsdp2": fsdp2,
    "fsdp2-offload": functools.partial(fsdp2, offload_policy=fsdp.CPUOffloadPolicy()),
    "dtensor": tensor_parallel,
    "hsdp": functools.partial(fsdp2, shape=(2, 2)),
}


def on_rank(rank, name):
    model = WRAPPERS[name](make_model().cuda())
    return train(model, "cuda", *(() if name == "dtensor" else (rank, dist.get_world_size())))


@pytest.mark.parametrize("name", WRAPPERS)
def test_ok_same_losses_as_on_the_cpu(request, name):
    run = request.getfixturevalue("four_ranks" if name == "hsdp" else "two_ranks")
    losses = torch.tensor(run(on_rank, name)).mean(0)
    torch.testing.assert_close(losses, torch.tensor(train(make_model(), "cpu")))


def in_a_pipeline(rank, name):
    """Returns the gradient of the first layer, on the rank that has it."""
    torch.manual_seed(0)
    layers, several = [nn.Linear(8, 8).cuda() for _ in range(4)], "Interleaved" in name
    device = torch.device("cuda", rank)
    parts = layers if several else [nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:])]
    stages = [pipelining.PipelineStage(parts[n], n, len(parts), device) for n in range(rank, len(parts), 2)]
    schedule = getattr(pipelining, name)(stages if several else stages[0], 4, loss_fn=nn.functional.mse_loss)
    batch = torch.ones(BATCH, 8, device=device)
    for _ in range(2):
        layers[0].zero_grad()
        schedule.step(target=batch) if rank else schedule.step(batch)
    return None if rank else layers[0].bias.grad.tolist()


@pytest.mark.parametrize("name", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_ok_pipeline(two_ranks, name):
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), torch.ones(BATCH, 8)
    nn.functional.mse_loss(model(batch), batch).backward()
    torch.testing.assert_close(torch.tensor(two_ranks(in_a_pipeline, name)[0]), model[0].bias.grad)


def normalized_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))


def with_sync_batch_norm(rank):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(normalized_model()).cuda()
    return [*train(ddp(model), "cuda", rank, 2), *model[1].running_var.tolist()]


def test_ok_sync_batch_norm_sees_the_whole_batch(two_ranks):
    model = normalized_model()
    expected = [*train(model, "cpu"), *model[1].running_var.tolist()]
    torch.testing.assert_close(torch.tensor(two_ranks(with_sync_batch_norm)).mean(0), torch.tensor(expected))


def without_stream_waits(rank):
    model = fsdp2(make_model().cuda())
    with mock.patch.object(torch.cuda.Stream, "wait_stream"):
        model(torch.ones(2, 8, device="cuda"))  # expect: stream-race  # earlier


def test_bug_fsdp2_without_its_stream_waits(two_ranks):
    two_ranks(without_stream_waits)
