"""The CUDA kernels of c10d's operators, through which every collective goes, also from C++."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pytest_gpucheck.device import effects
from pytest_gpucheck.device.distributed import calls, gpus
from pytest_gpucheck.device.distributed.arguments import binder, tensors_in
from pytest_gpucheck.device.distributed.events import Issued
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.simulator.distributed import captured, collectives, held, host, lanes, refusals
from pytest_gpucheck.device.simulator.distributed.backend import ProcessGroupNCCL, group_around
from pytest_gpucheck.device.simulator.distributed.bindings import c10d
from pytest_gpucheck.device.simulator.distributed.lanes import Lane, Work
from pytest_gpucheck.device.simulator.distributed.stalls import Wait
from pytest_gpucheck.device.simulator.distributed.transport import Transfer
from pytest_gpucheck.device.simulator.operators import override
from pytest_gpucheck.device.simulator.patching import C, cuda


class Call:
    def __init__(self, name: str, arguments: dict[str, Any], backend: Any) -> None:
        self.name, self.arguments = name, arguments
        values = list(arguments.values())
        self.tensors = [] if name == "barrier" else list(tensors_in(values))
        self.outputs = list(tensors_in(values[0])) if effects.marks_a_write(f"c10d::{name}") else []
        self.device = next(tensor.device for tensor in tensors_in(values) if tensor.is_cuda)
        if name == "barrier":
            index = gpus.of_barrier(arguments["device_ids"], backend.bound_device_id, backend.used_devices())
            self.device = torch.device("cuda", index)


@functools.cache
def _parameters(function: Callable[..., Transfer]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def _describe(call: Call, backend: ProcessGroupNCCL) -> tuple[Issued, ...]:
    return calls.describe(call.name, call.arguments, backend.group(), call.device.index, not backend.is_eager)


def _on_nccl(call: Call, backend: ProcessGroupNCCL) -> Work:
    __tracebackhide__ = True
    refusals.check_for_nccl(call.name, call.tensors, call.device, backend)
    backend.clear_shelves()
    function, arguments = collectives.BY_OPERATOR[call.name], call.arguments
    peer, is_async = arguments.get("dst", arguments.get("src")), arguments.get("async_op", True)
    lane, current = backend.lane(call.device, peer), cuda.current_stream(call.device)
    is_followed = backend.transport.size > 1 and feed.wants(Observer.distributed)
    issued = (feed.attempt(_describe, call, backend) or ()) if is_followed else ()
    numbers = tuple(one.number for one in issued)

    def begin(*values: Any) -> Transfer:
        __tracebackhide__ = True
        transfer = function(backend.transport, *values)
        transfer.numbers = numbers
        calls.announce(issued)  # Before any peer can act on the data.
        transfer.start(Wait(numbers))
        return transfer

    values = [arguments[name] for name in _parameters(function)]
    if cuda.is_current_stream_capturing():
        with host.behind_the_scenes():
            function(backend.transport, *values)  # What is refused is refused now, and not at a replay.
        if is_async:
            lane.follow_caller()
        stream = lane.stream if is_async else current
        transfer = captured.queue(lane, stream, begin, values, call.tensors, call.outputs)
    elif peer is None and call.name != "barrier" and held.is_concerned():
        with host.behind_the_scenes():
            function(backend.transport, *values)  # As above.
        if is_async:
            lane.follow_caller()
        stream = lane.stream if is_async else current
        transfer = held.queue(call.name, lane, stream, begin, values, call.tensors, call.outputs)
    else:
        held.before_transfer(lane)
        transfer = lane.queue(lambda: begin(*values), call.tensors, call.outputs)
        if is_async:  # Only now, since a call that is refused queues nothing.
            lane.follow_caller()
        if peer is None and not (backend.is_connected or calls.in_batch()):
            lane.complete(transfer)  # NCCL connects at the first collective, and the host waits for that.
        backend.is_connected |= peer is None or calls.in_batch()
    if not is_async:
        is_firm = call.name == "barrier" or lanes.is_on_default_stream(call.device)
        lane.complete(transfer, Wait(is_firm=is_firm))
        if call.name == "barrier":
            current.synchronize()
        return Work(lane, transfer, current, call.outputs, [])
    stash = call.tensors if peer is None else []  # The tap knows that a send or receive calls record_stream.
    if batch := backend.batch:
        batch.last = lane, transfer
        batch.stash += stash
        stash = []
    work = Work(lane, transfer, lane.stream, call.outputs, stash)
    work.numbers = () if calls.in_batch() else numbers
    if call.name == "barrier":
        work.after_wait = lambda: cuda.current_stream(call.device).synchronize()
    return work


def _on_gloo(call: Call, backend: Any, operator: Any) -> Work:
    """Gloo copies to the host and back on a stream from the pool, whether or not the call is asynchronous."""
    refusals.check_for_gloo(call.name)
    lane = Lane(call.device, priority=-1)
    lane.follow_caller()
    held.before_transfer(lane)
    downloaded = lane.stream.record_event()

    def begin() -> Transfer:
        group = group_around(backend, host.CPU, c10d.ProcessGroup.BackendType.GLOO)
        copies = tree_map_only(Tensor, lambda tensor: host.alias(tensor).clone(), call.arguments)
        result = operator(*{**copies, "process_group": group.boxed()}.values())
        on_host = c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result)

        def complete() -> None:
            on_host.wait()
            for output, copy in zip(call.outputs, tensors_in(next(iter(copies.values()))), strict=False):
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
    schema, bind = operator._schema, binder(operator)
    torchs_own = torch.library.get_kernel(operator, "CUDA")

    def kernel(*args: Any) -> Any:
        __tracebackhide__ = True
        arguments = bind(args)
        backend = calls.backend_of(c10d.ProcessGroup.unbox(arguments["process_group"]))
        is_nccl = isinstance(backend, ProcessGroupNCCL)
        if not (is_nccl or (isinstance(backend, c10d.ProcessGroupGloo) and name != "barrier")):
            return torchs_own.call_boxed(C.DispatchKeySet(C.DispatchKey.CUDA), *args)
        with host.no_modes():
            call = Call(name, arguments, backend)
            with cuda.device(call.device):
                if not is_nccl and cuda.is_current_stream_capturing():
                    raise NotSimulated("gloo's collectives inside a CUDA graph")
                work = _on_nccl(call, backend) if is_nccl else _on_gloo(call, backend, operator)
        boxed = lanes.handle_of(work).boxed()
        return boxed if len(schema.returns) == 1 else (args[0], boxed)

    return kernel


def install() -> None:
    for name in (*collectives.BY_OPERATOR, *refusals.NOT_IN_NCCL):
        if hasattr(torch.ops.c10d, name):
            override(f"c10d::{name}", _kernel(name))
