"""Code that runs inside torch's: hooks, custom operators, modes and subclasses. Model-labelled."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pytest_gpucheck import declare_access


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def test_bug_offloading_hook_copies_without_waiting():
    side, kept = torch.cuda.Stream(), []

    def pack(tensor):
        kept.append(tensor)
        with torch.cuda.stream(side):
            return tensor.detach().to("cpu", non_blocking=True)  # expect: stream-race

    x = torch.ones(8, device="cuda", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda host: host.cuda()):
        x.exp()  # earlier
    torch.cuda.synchronize()


def test_ok_offloading_hook_waits_and_records():
    side = torch.cuda.Stream()

    def pack(tensor):
        side.wait_stream(torch.cuda.current_stream())
        tensor.record_stream(side)
        with torch.cuda.stream(side):
            return tensor.detach().to("cpu", non_blocking=True), side.record_event()

    def unpack(saved):
        saved[1].wait()
        return saved[0].cuda(non_blocking=True)

    x = torch.zeros(8, device="cuda", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        loss = x.exp().sin().relu().sum()
    loss.backward()
    torch.cuda.synchronize()


def test_ok_save_on_cpu_and_checkpoint():
    layer, x = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda", requires_grad=True)
    with torch.cuda.stream(forked()):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            y = layer(x).tanh()
        checkpoint(layer, y, use_reentrant=False).sum().backward()
    torch.cuda.synchronize()


def test_bug_gradient_hook_reduces_on_a_side_stream():
    side, weight = torch.cuda.Stream(), torch.ones(8, device="cuda", requires_grad=True)

    def reduce(parameter):
        with torch.cuda.stream(side):
            parameter.grad.div_(2)  # expect: stream-race

    weight.register_post_accumulate_grad_hook(reduce)
    (weight * 3).sum().backward()  # earlier
    torch.cuda.synchronize()


def test_bug_saved_activation_overwritten_during_backward():
    weight, x = torch.ones(8, device="cuda", requires_grad=True), torch.ones(8, device="cuda")
    loss = (weight * x).sum()
    side = forked()
    loss.backward()  # earlier
    with torch.cuda.stream(side):
        x.zero_()  # expect: stream-race
    torch.cuda.synchronize()


@torch.library.custom_op("gpucheck_cases::forgets_to_join", mutates_args=["x"])
def forgets_to_join(x: torch.Tensor, joins: bool) -> None:
    side = forked()
    with torch.cuda.stream(side):
        x.add_(1)  # earlier
    if joins:
        torch.cuda.current_stream().wait_stream(side)


def leave_work(x):
    """Under a dispatch mode, a report names this line and not the one inside the operator."""
    forgets_to_join(x, False)  # earlier


def test_bug_custom_operator_leaves_work_on_a_side_stream():
    x = torch.ones(8, device="cuda")
    leave_work(x)
    x.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_custom_operator_joins_its_side_stream():
    x = torch.ones(8, device="cuda")
    forgets_to_join(x, True)
    x.sum()


@torch.library.custom_op("gpucheck_cases::opaque", mutates_args=["target"])
def opaque(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """As if it launched a raw kernel."""
    return torch.empty_like(source)


def test_bug_opaque_operator_is_judged_by_its_schema():
    source, target = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    with torch.cuda.stream(forked()):
        result = opaque(source, target)  # earlier
    source.sum()
    target.sum()  # expect: stream-race
    result.sum()  # expect: stream-race
    source.zero_()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_declared_kernel():
    source, target = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    with torch.cuda.stream(forked()):
        declare_access(reads=source, writes=[target[:4]], name="my_kernel")  # earlier
    source.sum(), target[4:].sum()
    target.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_declaring_something_else_is_refused():
    with pytest.raises(TypeError, match="writes takes tensors, not int"):
        declare_access(writes=[1])


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_bug_under_a_dispatch_mode():
    x = torch.ones(8, device="cuda")
    with torch.cuda.stream(forked()):
        x.add_(1)  # earlier
    with Recording() as mode:
        x.neg()  # expect: stream-race
    torch.cuda.synchronize()
    assert mode.seen == [torch.ops.aten.neg.default]


def test_bug_in_inference_mode():
    with torch.inference_mode():
        x, weight = torch.ones(2, 4, device="cuda"), torch.ones(4, 4, device="cuda")
        with torch.cuda.stream(forked()):
            weight.mul_(2)  # earlier
        torch.nn.functional.linear(x, weight)  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_under_vmap():
    x = torch.ones(2, 4, device="cuda")
    with torch.cuda.stream(forked()):
        x.mul_(2)  # earlier
    torch.vmap(torch.sin)(x)  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_through_dlpack():
    x = torch.ones(8, device="cuda")
    alias = torch.from_dlpack(x[4:])
    with torch.cuda.stream(forked()):
        x.mul_(2)  # earlier
    alias.sum()  # expect: stream-race
    torch.cuda.synchronize()
