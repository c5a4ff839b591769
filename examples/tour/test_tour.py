"""A bug for each check but `launches`, whose bug is in fill.cu. No assertion here notices its bug."""

import torch
import torch.distributed as dist
import triton
import triton.language as tl


def train(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    loss = torch.ones(1, device="cuda")
    if rank == 0:
        dist.all_reduce(loss)  # The other rank never joins.
    dist.destroy_process_group()


def test_collectives(tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path / "store",), nprocs=2)


def test_races():
    batch = torch.ones(1024, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):  # It does not wait for the batch.
        assert batch.sum().item() == 1024


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets, mask=offsets < n))  # The store has no mask.


def test_kernels():
    x, out = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda")
    double[(2,)](x, out, 100, BLOCK=64)
    assert out.tolist() == [2] * 100


def test_memory():
    cache = torch.empty(8, 4, device="cuda")
    cache[:2] = 1
    weights = torch.tensor([0.5] * 2 + [0.0] * 6, device="cuda")  # Zero times garbage can be NaN.
    assert len((weights @ cache).tolist()) == 4


def scan_or_flip(x):
    tiles = -(x.size(0) // 2 // -4)
    return x.cumsum(0) if tiles > 2 else x.flip(0)


def test_guards():
    x = torch.arange(30.0)
    assert torch.equal(torch.compile(scan_or_flip, backend="eager", dynamic=True)(x), scan_or_flip(x))


def test_numerics():
    x = torch.tensor([-2.0, 4.0], requires_grad=True)
    y = torch.where(x > 1, x.sqrt(), x)  # It guards the value, and not the gradient.
    y.sum().backward()
    assert y.tolist() == [-2, 2]


def test_context():
    torch.cuda.set_stream(torch.cuda.Stream())  # It never switches back.
    assert torch.ones(8, device="cuda").sum().item() == 8
