"""Seeded random programs on the simulator, beside a naive shadow: a bool tensor on the CPU for each tensor.

Each program ends by reading every element, and the simulator must object to exactly the undefined ones.
"""

import random

import pytest
import torch

from pytest_gpucheck.device import undefined

SIZE = 4


def anywhere(flags, dim):
    return flags.any(dim, keepdim=True).expand(SIZE, SIZE).clone()


def random_view(rng):
    """The same function serves a tensor and its flags."""
    rows, columns = (slice(rng.randrange(SIZE), None, rng.choice([1, 1, 2])) for _ in range(2))
    transposes = rng.random() < 0.3
    return lambda matrix: (matrix.t() if transposes else matrix)[rows, columns]


def step(rng, pool):
    (a, bad_a), (b, bad_b) = rng.sample(pool, 2)
    view, dim = random_view(rng), rng.randrange(2)
    order = torch.tensor(rng.sample(range(SIZE), SIZE))
    some = order[: rng.randrange(1, SIZE)]
    mask = torch.tensor([[rng.random() < 0.5 for _ in range(SIZE)] for _ in range(SIZE)])
    made = None
    match rng.randrange(17):
        case 0:
            made = torch.empty_like(a), torch.ones_like(bad_a)
        case 1 | 2:
            view(a).fill_(rng.random()), view(bad_a).fill_(False)
        case 3:
            view(a).copy_(view(b)), view(bad_a).copy_(view(bad_b))
        case 4:
            view(a).add_(view(b)), view(bad_a).logical_or_(view(bad_b))
        case 5:
            torch.sin(view(b), out=view(a)), view(bad_a).copy_(view(bad_b))
        case 6:
            made = a.double().float(), bad_a.clone()
        case 7:
            made = torch.where(mask.cuda(), a, b), torch.where(mask, bad_a, bad_b)
        case 8:
            a.masked_fill_(mask.cuda(), 1), bad_a.masked_fill_(mask, False)
        case 9:
            made = a.index_select(dim, order.cuda()), bad_a.index_select(dim, order)
        case 10:
            a[some.cuda()], bad_a[some] = b[: len(some)], bad_b[: len(some)]
        case 11:
            a.index_add_(0, some.cuda(), b[: len(some)])
            bad_a[some] |= bad_b[: len(some)]
        case 12:
            made = a.mean(dim, keepdim=True).expand(SIZE, SIZE).clone(), anywhere(bad_a, dim)
        case 13:
            made = a.sin() @ b.sin(), anywhere(bad_a, 1) | anywhere(bad_b, 0)
        case 14:
            made = torch.cat([a[:1], b[1:]]), torch.cat([bad_a[:1], bad_b[1:]])
        case 15:
            made = a.cumsum(dim), bad_a.cumsum(dim) > 0
        case 16:
            made = a.triu(), bad_a.triu()
    if made:
        pool[rng.randrange(len(pool))] = made


def is_reported(element):
    element.item()
    return bool(undefined.take_uses())


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_ok_random_programs(first_seed):
    verdicts = []
    for seed in range(first_seed, first_seed + 50):
        rng = random.Random(seed)
        pool = [
            (allocate(SIZE, SIZE, device="cuda"), torch.full((SIZE, SIZE), allocate is torch.empty))
            for allocate in (torch.empty, torch.empty, torch.rand, torch.rand)
        ]
        for _ in range(12):
            step(rng, pool)
        assert undefined.take_uses() == []
        for tensor, bad in pool:
            assert [[is_reported(element) for element in row] for row in tensor] == bad.tolist(), seed
            verdicts += bad.flatten().tolist()
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
