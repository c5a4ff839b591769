"""The classes under `torch.cuda.Stream` and `Event`. Like `torch.Stream`, they call the device guard."""

from __future__ import annotations

from typing import Any

import torch

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import C, cuda, rebase, replace, replace_bindings

_CUDA = int(C._autograd.DeviceType.CUDA)
_CYCLES_PER_SECOND = 1.41e9


class StreamBase(torch.Stream):
    def __new__(
        cls,
        priority: int = 0,
        stream_id: int = 0,
        device_index: int = 0,
        device_type: int = 0,
        stream_ptr: int | None = None,
    ) -> Any:
        new: Any = torch.Stream.__new__
        cuda._lazy_init()
        if stream_ptr is not None:
            return new(cls, stream_id=stream_ptr, device_index=native.current_device(), device_type=_CUDA)
        if stream_id or device_index or device_type:
            return new(cls, stream_id=stream_id, device_index=device_index, device_type=device_type)
        return new(cls, torch.device("cuda", native.current_device()), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @property
    def priority(self) -> int:
        return int(native.priority_of(self.stream_id))

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class EventBase(torch.Event):
    _is_timed: bool
    _is_external: bool

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        new: Any = torch.Event.__new__
        event = new(cls, "cuda", enable_timing=enable_timing)
        event._is_timed, event._is_external = enable_timing, external
        return event

    def record(self, stream: Any = None) -> None:
        torch.Event.record(self, stream)
        if self._is_external:  # It exists only from its first record on.
            native.mark_external(self.event_id)

    @property
    def cuda_event(self) -> int:
        return self.event_id

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return super().device if self.event_id else None

    def elapsed_time(self, end: Any) -> float:  # type: ignore[override]
        # The base class refuses a subclass as its argument.
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(native.elapsed_time(self.event_id, end.event_id))

    def ipc_handle(self) -> bytes:
        raise NotSimulated("sharing CUDA events between processes")

    @classmethod
    def from_ipc_handle(cls, device: object, handle: bytes) -> Any:  # type: ignore[override]
        raise NotSimulated("sharing CUDA events between processes")


def _set_stream(stream_id: int = 0, device_index: int = 0, device_type: int = _CUDA) -> None:
    C._accelerator_setStream(torch.Stream(stream_id, device_index, device_type))


def _identify(handle: int, device: int) -> tuple[int, int, int]:
    native.current_stream(device)  # Refuses a bad ordinal.
    return handle, native.current_device() if device < 0 else device, _CUDA


def install() -> None:
    replace(C, "_CudaStreamBase", StreamBase)
    replace(C, "_CudaEventBase", EventBase)
    rebase(cuda.streams, "ExternalStream", rebase(cuda.streams, "Stream", StreamBase))
    rebase(cuda.streams, "Event", EventBase)
    replace_bindings(
        {
            "_cuda_getCurrentStream": lambda device: _identify(native.current_stream(device), device),
            "_cuda_getCurrentRawStream": lambda device: native.current_stream(device),
            "_cuda_getDefaultStream": lambda device: _identify(0, device),
            "_cuda_getStreamFromExternal": lambda handle, device: _identify(handle, device),
            "_cuda_setStream": _set_stream,
            "_cuda_synchronize": lambda: C._accelerator_synchronizeDevice(native.current_device()),
            "_cuda_sleep": lambda cycles: native.keep_busy(cycles / _CYCLES_PER_SECOND),
            "_cuda_get_sync_debug_mode": lambda: native.sync_debug_mode(),
            "_cuda_set_sync_debug_mode": lambda mode: native.set_sync_debug_mode(mode),
        }
    )
