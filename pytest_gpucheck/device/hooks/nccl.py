"""Tells the observers of the calls to real NCCL. The simulator tells of its own."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_gpucheck.device.distributed import arguments, calls, gpus, methods
from pytest_gpucheck.device.distributed.events import Attempted, Group, Issued
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.distributed,)

# Every call passes this key on its way to the backend, also one from C++, and no kernel of torch's has it.
_KEY = "BackendSelect"
_CUDA, _SELECT = torch._C.DispatchKey.CUDA, torch._C.DispatchKey.BackendSelect


@dataclass
class _Known:
    group: Group | None
    is_nccl: bool
    devices: set[int] = field(default_factory=set)


class _Latest(threading.local):
    numbers: tuple[int, ...] = ()


class _Calls:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._groups: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._works: weakref.WeakKeyDictionary[Any, tuple[int, ...]] = weakref.WeakKeyDictionary()
        self._latest = _Latest()

    def install(self, patches: Patches) -> None:
        library = torch.library.Library("c10d", "IMPL")
        patches.callback(library._destroy)
        for name in arguments.KINDS:
            if hasattr(torch.ops.c10d, name):
                library.impl(name, self._kernel(name), _KEY, with_keyset=True)
        if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
            batching = _batching(torch.ops._c10d_functional.batch_p2p_ops.default)
            library = torch.library.Library("_c10d_functional", "IMPL")
            patches.callback(library._destroy)
            library.impl("batch_p2p_ops", batching, _KEY, with_keyset=True)
        group_class, backend_class = torch.distributed.ProcessGroup, torch.distributed.ProcessGroupNCCL
        for name in methods.call_names(group_class):
            methods.watch(patches, group_class, name, self._note_work)
        for cls, begin, end in (
            (group_class, "_start_coalescing", "_end_coalescing"),
            (backend_class, "_group_start", "_group_end"),
        ):
            if begin in vars(cls):  # The NCCL backend of torch 2.16 has no such pair.
                methods.watch(patches, cls, begin, self._begin_batch)
                methods.watch(patches, cls, end, self._end_batch)
        methods.watch(patches, torch.distributed.Work, "wait", self._wait)

    def _kernel(self, name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.c10d, name).default
        bind, feed = arguments.binder(operator), self._feed

        def kernel(keys: Any, *args: Any) -> Any:
            __tracebackhide__ = True
            issued = feed.attempt(self._attempt, name, bind(args)) if keys.has(_CUDA) else None
            is_refused = False
            try:
                return operator.redispatch(keys.remove(_SELECT), *args)
            except Exception as error:  # NCCL's own errors, such as for a shared GPU, come from a real call.
                is_refused = "NCCL error" not in str(error)
                raise
            finally:
                if issued:
                    feed.tell(Observer.distributed, Attempted((), threading.get_ident()))
                    calls.announce(() if is_refused else issued)

        return never_compiled(kernel)

    def _attempt(self, name: str, values: dict[str, Any]) -> tuple[Issued, ...]:
        process_group = torch.distributed.ProcessGroup.unbox(values["process_group"])
        if not (known := self._groups.get(process_group)):
            known = self._groups[process_group] = _Known(
                calls.group_of(process_group), calls.is_nccl(process_group)
            )
        if not known.is_nccl or process_group.size() == 1:
            return ()
        bound = process_group.bound_device_id
        with torch._C.DisableTorchFunction():
            if name == "barrier":
                device = gpus.of_barrier(values["device_ids"], bound, known.devices)
            else:
                device = max(tensor.get_device() for tensor in arguments.tensors_in(list(values.values())))
            known.devices.add(device)
            issued = calls.describe(name, values, known.group, device, is_lazy=not bound)
        self._latest.numbers = tuple(call.number for call in issued)
        if torch.cuda.is_current_stream_capturing():
            return tuple(call._replace(captured=True) for call in issued)
        self._feed.tell(Observer.distributed, Attempted(issued, threading.get_ident()))
        return issued

    def _note_work(self, original: Any, process_group: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._latest.numbers = ()
        work = original(*args, **kwargs)
        if work and self._latest.numbers and not calls.in_batch():
            self._works[work] = self._latest.numbers
        return work

    def _begin_batch(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(*args, **kwargs)
        calls.begin_batch()

    def _end_batch(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        numbers = calls.end_batch()
        if work := original(*args, **kwargs):
            self._works[work] = numbers
        return work

    def _wait(self, original: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if numbers := self._works.get(work):
            stream = None if methods.wait_holds_host(*args, **kwargs) else torch.cuda.current_stream()
            self._feed.attempt(calls.announce_wait, numbers, stream, torch.cuda.is_current_stream_capturing())
        return original(*args, **kwargs)


def _batching(operator: Any) -> Callable[..., Any]:
    """This operator opens its batch in C++."""

    def kernel(keys: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        calls.begin_batch()
        try:
            return operator.redispatch(keys.remove(_SELECT), *args)
        finally:
            calls.end_batch()

    return never_compiled(kernel)


def install(feed: Feed, patches: Patches) -> None:
    if feed.simulated or not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return
    waiting = [_Calls(feed)]

    def register_backend(original: Any, process_group: Any, *args: Any, **kwargs: Any) -> None:
        """Only the first NCCL group with peers brings the kernels, so other programs pay nothing."""
        original(*args, **kwargs)
        if waiting and process_group.size() > 1 and calls.is_nccl(process_group):
            feed.attempt(waiting.pop().install, patches)

    methods.watch(patches, torch.distributed.ProcessGroup, "_register_backend", register_backend)
