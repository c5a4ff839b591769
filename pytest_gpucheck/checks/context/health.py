"""Finds out whether the CUDA context is still usable: no sticky error, and no graph capture left open."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_gpucheck.checks.context.changes import Site
from pytest_gpucheck.checks.context.recorder import site_of
from pytest_gpucheck.device import graph_calls

_C: Any = torch._C
_CUDA_ERROR = re.compile(r"CUDA error|CUDA driver error|CUBLAS_STATUS|CUDNN_STATUS|cuDNN error|graph capture")


@dataclass(eq=False)
class Capture:
    graph: Any  # Held, since a graph that is dropped leaves its stream capturing with no way to end it.
    stream: tuple[int, int, int]
    site: Site


def is_cuda_error(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if any(isinstance(text, str) and _CUDA_ERROR.search(text) for text in error.args):
            return True
        if any(map(is_cuda_error, getattr(error, "exceptions", ()))):  # Several finalizers have failed.
            return True
        error = error.__cause__ or error.__context__
    return False


class Health:
    """It never initialises CUDA, or touches a device that has no context yet."""

    def __init__(self, devices: int, unheard: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._devices = range(devices)
        self._unheard = unheard
        self._captures: list[Capture] = []
        self.met_unknown_capture = False

    def follow_captures(self, until: contextlib.ExitStack) -> None:
        until.enter_context(graph_calls.following(began=self._began, ended=self._ended))

    def open_captures(self) -> list[Capture]:
        self._captures = [capture for capture in self._captures if self._is_open(capture)]
        return self._captures

    def end_capture(self, capture: Capture) -> None:
        # An invalid capture ends with an error, and an empty one with a warning.
        with self._on_stream_of(capture), contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            capture.graph.capture_end()
        self._captures = [other for other in self._captures if other is not capture]

    def sticky_error(self) -> str:
        """The first line of CUDA's message, or "". A synchronise is illegal during a capture."""
        if not vars(torch.cuda)["_initialized"] or self.open_captures():
            return ""
        # An error that is not sticky, such as a bad ordinal, may wait to be reported once.
        return self._synchronize() and self._synchronize()

    def allocations(self) -> int:
        """How many there have been. The allocator answers this even when the context is broken."""
        if not vars(torch.cuda)["_initialized"]:
            return 0
        return sum(_C._cuda_memoryStats(device)["allocation"]["all"]["allocated"] for device in self._devices)

    def _synchronize(self) -> str:
        with self._unheard():
            debug_mode = _C._cuda_get_sync_debug_mode()
            try:
                current = _C._cuda_getDevice()
                if _C._cuda_hasPrimaryContext(current) and _C._cuda_isCurrentStreamCapturing():
                    self.met_unknown_capture = True
                    return ""
                if debug_mode:
                    _C._cuda_set_sync_debug_mode(0)
                for device in filter(_C._cuda_hasPrimaryContext, self._devices):
                    if device == current:
                        _C._cuda_synchronize()
                        continue
                    _C._cuda_exchangeDevice(device)
                    try:
                        _C._cuda_synchronize()
                    finally:
                        _C._cuda_maybeExchangeDevice(current)
            except RuntimeError as error:
                return str(error).partition("\n")[0] or type(error).__name__
            finally:
                if debug_mode:
                    _C._cuda_set_sync_debug_mode(debug_mode)
        return ""

    def _began(self, graph: Any, worked: bool) -> None:
        if worked:
            stream = _C._cuda_getCurrentStream(_C._cuda_getDevice())
            self._captures.append(Capture(graph, stream, site_of(sys._getframe())))

    def _ended(self, graph: Any, worked: bool) -> None:
        self._captures = [
            c for c in self._captures if c.graph is not graph or (not worked and self._is_open(c))
        ]

    def _is_open(self, capture: Capture) -> bool:
        with contextlib.suppress(RuntimeError), self._on_stream_of(capture):
            return bool(_C._cuda_isCurrentStreamCapturing())
        return False

    @contextlib.contextmanager
    def _on_stream_of(self, capture: Capture) -> Iterator[None]:
        with self._unheard():
            device, stream = _C._cuda_getDevice(), _C._cuda_getCurrentStream(capture.stream[1])
            _set_stream(capture.stream)
            try:
                yield
            finally:
                _set_stream(stream)
                _C._cuda_maybeExchangeDevice(device)


def _set_stream(stream: tuple[int, int, int]) -> None:
    _C._cuda_setStream(stream_id=stream[0], device_index=stream[1], device_type=stream[2])
