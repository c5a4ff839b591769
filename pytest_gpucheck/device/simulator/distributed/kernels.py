"""The CUDA kernels of c10d's operators, through which every collective goes, also from C++."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.distributed import captured, collectives, host, lanes
from pytest_gpucheck.device.simulator.distributed.backend import ProcessGroupNCCL, backend_of, group_around
from pytest_gpucheck.device.simulator.distributed.bindings import c10d
from pytest_gpucheck.device.simulator.distributed.lanes import Lane, Work
from pytest_gpucheck.device.simulator.distributed.transport import Transfer
from pytest_gpucheck.device.simulator.operators import override
from pytest_gpucheck.device.simulator.patching import C, cuda

_NOT_IN_NCCL = ("allgather_coalesced_", "recv_any_source_")
_WRITE_NOTHING = ("send", "barrier")  # The others write their first argument.


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors(member)


class Call:
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name, self.arguments = name, arguments
        values = list(arguments.values())
        self.tensors = [] if name == "barrier" else list(_tensors(values))
        self.outputs = [] if name in _WRITE_NOTHING else list(_tensors(values[0]))
        self.device = next(tensor.device for tensor in _tensors(values) if tensor.is_cuda)
        if arguments.get("device_ids"):
            self.device = torch.device("cuda", arguments["device_ids"][0])


@functools.cache
def _parameters(function: Callable[..., Transfer]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def _on_nccl(call: Call, backend: ProcessGroupNCCL) -> Work:
    if call.name in _NOT_IN_NCCL:
        raise RuntimeError(f"ProcessGroupNCCL does not support {call.name.rstrip('_')}")
    function, arguments = collectives.BY_OPERATOR[call.name], call.arguments
    peer = arguments.get("dst", arguments.get("src"))
    lane, current = backend.lane(call.device, peer), cuda.current_stream(call.device)
    if is_async := arguments.get("async_op", True):
        lane.follow_caller()
    begin = functools.partial(function, backend.transport)
    values = [arguments[name] for name in _parameters(function)]
    if cuda.is_current_stream_capturing():
        stream = lane.stream if is_async else current
        transfer = captured.queue(lane, stream, begin, values, call.tensors, call.outputs)
    else:
        transfer = lane.queue(lambda: begin(*values), call.tensors, call.outputs)
    if not is_async:
        lane.complete(transfer)
        if call.name == "barrier":
            current.synchronize()
        return Work(lane, transfer, current, call.outputs, [])
    stash = call.tensors if peer is None else []  # The tap knows that a send or receive calls record_stream.
    if batch := backend.batch:
        batch.last = lane, transfer
        batch.stash += stash
        stash = []
    work = Work(lane, transfer, lane.stream, call.outputs, stash)
    if call.name == "barrier":
        work.after_wait = lambda: cuda.current_stream(call.device).synchronize()
    return work


def _on_gloo(call: Call, backend: Any, operator: Any) -> Work:
    """Gloo copies to the host and back on a stream from the pool, whether or not the call is asynchronous."""
    lane = Lane(call.device, priority=-1)
    lane.follow_caller()
    downloaded = lane.stream.record_event()

    def begin() -> Transfer:
        group = group_around(backend, host.CPU, c10d.ProcessGroup.BackendType.GLOO)
        copies = tree_map_only(Tensor, lambda tensor: host.alias(tensor).clone(), call.arguments)
        result = operator(*{**copies, "process_group": group.boxed()}.values())
        on_host = c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result)

        def complete() -> None:
            on_host.wait()
            for output, copy in zip(call.outputs, _tensors(next(iter(copies.values()))), strict=False):
                if not host.is_freed(output):
                    host.alias(output).copy_(copy)

        return Transfer(complete, on_host.is_completed)

    tensors = call.tensors

    def after_wait() -> None:
        downloaded.synchronize()
        lanes.keep_for(lane.stream, tensors)
        tensors.clear()

    work = Work(lane, lane.queue(begin, tensors, call.outputs), lane.stream, call.outputs, tensors)
    work.after_wait = after_wait
    return work


def _kernel(name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    schema = operator._schema
    torchs_own = torch.library.get_kernel(operator, "CUDA")

    def kernel(*args: Any) -> Any:
        __tracebackhide__ = True
        defaults = [argument.default_value for argument in schema.arguments[len(args) :]]
        arguments = {a.name: value for a, value in zip(schema.arguments, [*args, *defaults], strict=True)}
        backend = backend_of(c10d.ProcessGroup.unbox(arguments["process_group"]))
        is_nccl = isinstance(backend, ProcessGroupNCCL)
        if not (is_nccl or (isinstance(backend, c10d.ProcessGroupGloo) and name != "barrier")):
            return torchs_own.call_boxed(C.DispatchKeySet(C.DispatchKey.CUDA), *args)
        with host.no_modes():
            call = Call(name, arguments)
            with cuda.device(call.device):
                if not is_nccl and cuda.is_current_stream_capturing():
                    raise NotSimulated("gloo's collectives inside a CUDA graph")
                work = _on_nccl(call, backend) if is_nccl else _on_gloo(call, backend, operator)
        boxed = lanes.handle_of(work).boxed()
        return boxed if len(schema.returns) == 1 else (args[0], boxed)

    return kernel


def install() -> None:
    for name in (*collectives.BY_OPERATOR, *_NOT_IN_NCCL):
        if hasattr(torch.ops.c10d, name):
            override(f"c10d::{name}", _kernel(name))
