"""Cases that the mode which fills in nullcuda's values cannot run. Model-labelled."""

import torch
from torch.testing._internal.two_tensor import TwoTensor


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def test_bug_inside_a_wrapper_subclass():
    pair = TwoTensor(torch.ones(8, device="cuda"), torch.ones(8, device="cuda"))
    with torch.cuda.stream(forked()):
        pair.add_(1)  # earlier
    pair.b.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_fake_tensors_touch_no_memory():
    x = torch.ones(8, device="cuda")
    with torch.cuda.stream(forked()):
        x.mul_(2)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        x.sum()
    torch.cuda.synchronize()


def test_bug_tensor_printed():
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)  # earlier
    repr(host)  # expect: host-race
    torch.cuda.synchronize()


def test_bug_foreach_copy_downloads():
    hosts = [torch.zeros(4, pin_memory=True) for _ in range(2)]
    sources = [torch.ones(4, device="cuda") for _ in range(2)]
    torch._foreach_copy_(hosts, sources, non_blocking=True)  # earlier
    hosts[1].sum()  # expect: host-race
    torch.cuda.synchronize()
