import random

import pytest
import torch


@pytest.mark.parametrize("seed", range(3))
def test_random_allocations_never_overlap_and_all_come_back(seed):
    chance, live = random.Random(seed), []
    streams = [torch.cuda.default_stream(1), torch.cuda.Stream(1)]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats(1)
    for _ in range(1500):
        if live and chance.random() < 0.48:
            live.pop(chance.randrange(len(live))).record_stream(chance.choice(streams))
            continue
        with torch.cuda.stream(chance.choice(streams)):
            live.append(torch.empty(int(2 ** chance.uniform(0, 24)), dtype=torch.uint8, device="cuda"))
        spans = sorted((x.data_ptr(), x.data_ptr() + x.numel()) for x in live)
        assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:]))
    live.clear()
    torch.cuda.empty_cache()
    after = torch.cuda.memory_stats(1)
    assert all(after[name] == before[name] for name in before if name.endswith(".current"))
