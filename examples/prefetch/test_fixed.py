"""The twin of test_racy.py, with the line that gpucheck asks for."""

import pytest
import torch


class Prefetcher:
    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.buffer = torch.empty(256, 1024, device="cuda")

    def prefetch(self, batch):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.buffer.copy_(batch, non_blocking=True)

    def mean(self):
        torch.cuda.current_stream().wait_stream(self.stream)
        return self.buffer.mean()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mean_of_each_batch():
    loader, means = Prefetcher(), []
    for value in (1.0, 2.0, 3.0):
        loader.prefetch(torch.full((256, 1024), value, pin_memory=True))
        means.append(loader.mean())
    assert torch.stack(means).tolist() == [1, 2, 3]
