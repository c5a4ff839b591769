"""The class that stands in for ProcessGroupNCCL, and its place in `torch.distributed`."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pytest_gpucheck.device.distributed import calls, methods
from pytest_gpucheck.device.distributed.events import Group
from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.distributed import held
from pytest_gpucheck.device.simulator.distributed.bindings import c10d, replace_method
from pytest_gpucheck.device.simulator.distributed.lanes import Lane, Work, handle_of
from pytest_gpucheck.device.simulator.distributed.transport import Transfer, Transport
from pytest_gpucheck.device.simulator.patching import cuda, refusal, replace

_TIMEOUT = timedelta(minutes=10)
_CUDA = torch.device("cuda")
# C++ holds only the base of a backend, so the Python object must live as long as its group.
_registered: weakref.WeakKeyDictionary[Any, list[ProcessGroupNCCL]] = weakref.WeakKeyDictionary()
# Likewise between its wrapping for TORCH_DISTRIBUTED_DEBUG=DETAIL and its place in a group.
_wrapped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class NCCLConfig(SimpleNamespace):
    """NCCL's tuning, which changes no result."""


class Options(c10d.Backend.Options):  # type: ignore[misc,name-defined]
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__("nccl", _TIMEOUT)
        self.is_high_priority_stream = is_high_priority_stream
        self.config = NCCLConfig()
        self.split_from, self.split_color = None, 0

    def __deepcopy__(self, memo: object = None) -> Options:
        options = Options(self.is_high_priority_stream)
        options._timeout, options.config = self._timeout, copy.copy(self.config)
        return options

    __copy__ = __deepcopy__


@dataclass
class Batch:
    """The asynchronous work between `_start_coalescing` and `_end_coalescing`."""

    last: tuple[Lane, Transfer] | None = None
    stash: list[Tensor] = field(default_factory=list)


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _idle_gloo_options() -> Any:
    options = c10d.ProcessGroupGloo._Options()
    options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1", lazy_init=True)]
    options._threads = 1
    return options


class ProcessGroupNCCL(c10d.ProcessGroupGloo):  # type: ignore[misc,name-defined]
    """Not every torch lets Python subclass `Backend`, so the base is gloo's, and never connects."""

    Options = Options
    NCCLConfig = NCCLConfig
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    supports_coalescing = supports_splitting = True
    supports_time_estimate = supports_shrinking = False
    options: Any = None
    bound_device_id: torch.device | None = None

    def __init__(self, store: Any, rank: int, size: int, options: Any = None, device: Any = None) -> None:
        if not cuda.is_available():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        super().__init__(c10d.HashStore(), rank, size, _idle_gloo_options())
        self.options = options if isinstance(options, Options) else Options()
        if isinstance(options, timedelta):
            self.options._timeout = options
        members = self.options.global_ranks_in_group
        self.transport = Transport(store, rank, size, self.options._timeout, members)
        self.batch: Batch | None = None
        self.is_eager = device is not None
        self._lanes: dict[tuple[int, int | None], Lane] = {}
        self._splits = 0
        self._group: Group | None = None
        self.is_connected = self.is_eager  # To all members.

    def lane(self, device: torch.device, peer: int | None = None) -> Lane:
        """A group that connects lazily has a further stream for each peer of a lone send or receive."""
        key = device.index, None if self.is_eager or self.batch else peer
        if key not in self._lanes:
            self._lanes[key] = Lane(device, -1 if self.options.is_high_priority_stream else 0)
        return self._lanes[key]

    def clear_shelves(self) -> None:
        for lane in list(self._lanes.values()):
            lane.shelves.clear()

    def used_devices(self) -> set[int]:
        return {index for index, _ in self._lanes}

    def group(self) -> Group | None:
        if not self._group:
            owners = (group for group, backends in list(_registered.items()) if self in backends)
            self._group = next(filter(None, map(calls.group_of, owners)), None)
        return self._group

    def shutdown(self) -> None:
        for lane in list(self._lanes.values()):
            held.before_transfer(lane)
            with contextlib.suppress(dist.DistBackendError, NotSimulated):  # Often this is a `finally` block.
                lane.complete()
        self.abort()

    def abort(self) -> None:
        self.transport.close()
        self.clear_shelves()
        for lane in list(self._lanes.values()):
            lane.cancel("NCCL communicator was aborted.")

    def name(self) -> str:
        return "nccl"

    _get_backend_name = name

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.is_eager = self.is_connected = True

    def _is_initialized(self) -> bool:
        return self.is_eager or bool(self._lanes)

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = self.transport.timeout = timeout

    _set_default_timeout = set_timeout

    def comm_split_count(self) -> int:
        return self._splits

    def split(self, store: Any, ranks: Sequence[int], options: Any) -> ProcessGroupNCCL | None:
        self._splits += 1
        if self.rank() not in ranks:
            return None
        return ProcessGroupNCCL(store, list(ranks).index(self.rank()), len(ranks), options, _CUDA)

    def _start_coalescing(self) -> None:
        self.batch = Batch()
        calls.begin_batch()

    def _end_coalescing(self) -> Any:
        batch, self.batch, numbers = self.batch, None, calls.end_batch()
        if not (batch and batch.last):
            return None
        lane, transfer = batch.last
        work = Work(lane, transfer, lane.stream, [], batch.stash)
        work.numbers = numbers
        return handle_of(work)

    def _group_start(self) -> None:
        calls.begin_batch()

    def _group_end(self) -> None:
        calls.end_batch()

    perform_nocolor_split = _add_ephemeral_timeout = _set_enable_nan_check = _nothing
    register_mem_pool = deregister_mem_pool = _nothing
    _comm_ptr = refusal("NCCL's raw communicator")
    mem_allocator = property(refusal("NCCL's allocator"))


def group_around(backend: Any, device: torch.device, kind: Any) -> Any:
    group = c10d.ProcessGroup(c10d.HashStore(), backend.rank(), backend.size())
    group._set_default_backend(kind)
    group._register_backend(device, kind, backend)
    return group


def _through_the_dispatcher(name: str) -> Callable[..., Any]:
    """For code that calls a backend directly, with no group around it."""

    def method(self: ProcessGroupNCCL, *args: Any, **kwargs: Any) -> Any:
        group = group_around(self, _CUDA, c10d.ProcessGroup.BackendType.NCCL)
        return getattr(group, name)(*args, **kwargs)

    return method


def _split_group(
    group: Any,
    backend: ProcessGroupNCCL,
    ranks: list[int],
    timeout: timedelta | None = None,
    opts: Any = None,
    group_name: str | None = None,
    group_desc: str | None = None,
    device_types: Sequence[torch.device] | None = None,
) -> Any:
    name = group_name or f"{group.group_name}:split:{ranks}"
    store = c10d.PrefixStore(f"{name}/", group.get_group_store())
    options = copy.copy(opts if isinstance(opts, Options) else backend.options)
    options._timeout = timeout or options._timeout
    if not (part := backend.split(store, ranks, options)):
        return None
    kinds = c10d.ProcessGroup.BackendType
    result = c10d.ProcessGroup(store, part.rank(), part.size())
    result._set_default_backend(kinds.NCCL)
    result._register_backend(_CUDA, kinds.NCCL, part)
    if (cpu := torch.device("cpu")) in (device_types or group._device_types):
        gloo = c10d.ProcessGroupGloo(
            c10d.PrefixStore("cpu/", store), part.rank(), part.size(), options._timeout
        )
        result._register_backend(cpu, kinds.GLOO, gloo)
    result._set_group_name(name)
    result._set_group_desc(group_desc or f"{group.group_desc}:split")
    return result


def _divert(name: str, simulated: Callable[..., Any]) -> None:
    """A method of ProcessGroup that would call the idle base of our backend."""

    def method(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        backend = calls.backend_of(
            group, args[0].type if args and isinstance(args[0], torch.device) else "cuda"
        )
        if isinstance(backend, ProcessGroupNCCL):
            return simulated(group, backend, *args, **kwargs)
        return original(group, *args, **kwargs)

    replace_method(c10d.ProcessGroup, name, method)


def _end_too(name: str) -> None:
    """A group's other backends end as they always do."""

    def method(original: Any, group: Any) -> None:
        for backend in _registered.get(group, ()):
            getattr(backend, name)()
        original(group)

    replace_method(c10d.ProcessGroup, name, method)


def install() -> None:
    register = c10d.ProcessGroup._register_backend

    def register_backend(group: Any, device: torch.device, backend_type: Any, backend: Any = None) -> None:
        register(group, device, backend_type, backend)
        if isinstance(ours := calls.unwrapped(backend), ProcessGroupNCCL):
            _registered.setdefault(group, []).append(ours)
            ours.bound_device_id = group.bound_device_id or ours.bound_device_id

    c10d.ProcessGroup._register_backend = register_backend
    _divert("_start_coalescing", lambda group, backend, device_type: backend._start_coalescing())
    _divert("_end_coalescing", lambda group, backend, device_type: backend._end_coalescing())
    _divert("split_group", _split_group)
    _end_too("shutdown")
    _end_too("abort")
    for name in vars(c10d.ProcessGroup).keys() & methods.call_names(c10d.Backend):
        setattr(ProcessGroupNCCL, name, _through_the_dispatcher(name))

    module: Any = dist.distributed_c10d
    for name in ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"):
        if name == "ProcessGroupNCCL" or hasattr(c10d, name):
            for owner in (c10d, module, dist):
                replace(owner, name, ProcessGroupNCCL)
    wrap_for_debugging = module._create_process_group_wrapper

    def keep_and_wrap(wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper = wrap_for_debugging(wrapped_pg, *args, **kwargs)
        _wrapped[wrapper] = wrapped_pg
        return wrapper

    module._create_process_group_wrapper = keep_and_wrap
    module._NCCL_AVAILABLE = True
    module.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = _TIMEOUT
