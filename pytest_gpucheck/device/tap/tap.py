"""The process's one tap, which the checks share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.device import unobserved
from pytest_gpucheck.device.events import HOST, ROW, Event, Layout, Operator, Part, Stream
from pytest_gpucheck.device.tap import composites, native
from pytest_gpucheck.instrument import collector, exits

SANITIZER_IS_ON = (
    "PyTorch's CUDA sanitizer is on, and a process has room for only one of us. "
    "Unset TORCH_CUDA_SANITIZER, and do not import torch.cuda._sanitizer."
)


class LiveBlock(NamedTuple):
    tick: int  # When it was allocated.
    device: int
    address: int
    size: int  # 0 if no tensor has shown it, as for a library's workspace.
    site: int


# Unlike the constructor, it runs no Python code. A test with a model leaves hundreds of blocks.
_as_live_block: Callable[[tuple[int, ...]], LiveBlock] = functools.partial(tuple.__new__, LiveBlock)


def _as_array(numbers: Sequence[int]) -> tuple[ctypes.Array[ctypes.c_int64], int]:
    return (ctypes.c_int64 * len(numbers))(*numbers), len(numbers)


def _layout(header: Sequence[int], sizes: Sequence[int], byte_strides: Sequence[int]) -> list[int]:
    """As in layouts.h. The header is the device, the dtype and the item size."""
    pairs = zip(sizes, byte_strides, strict=True)
    return [*header, len(sizes), *(number for pair in pairs for number in pair)]


def _pairs(numbers: Sequence[int]) -> tuple[tuple[int, int], ...]:
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


class Tap:
    def __init__(self) -> None:
        self.native = native.load()
        self._users = 0
        self.sees_operators = False
        self._with_operators = contextlib.ExitStack()
        self._consume: Callable[[bytes], None] | None = None
        self._on_full = native.Callback(self._drain_in_background)
        self.layouts_in_use: Callable[[], Iterable[int]] = tuple  # Any other may be forgotten after a drain.
        self._draining = threading.Lock()
        self._devices: list[int] = []
        self._operators: dict[tuple[str, ...], int] = {}
        os.register_at_fork(after_in_child=self._forget_parent)

    # Life cycle

    def acquire(self, operators: bool = True) -> None:
        """Without `operators`, blocks have no size, and an operator costs nothing unless it allocates."""
        if not self._users:
            if not self.native.start():
                raise CannotStart(SANITIZER_IS_ON)
            unobserved.adjust_depth = self.native.hide
            exits.register(self._stop)  # Callbacks read Python's frames, so they must end before it does.
        self._users += 1
        if operators and not self.sees_operators:
            self.native.see_operators()
            self.sees_operators = True
            self._with_operators.enter_context(composites.left_out(self.native.leave_out_composites))

    def release(self) -> None:
        if self._users == 1:
            self._stop()
        self._users = max(self._users - 1, 0)

    def _stop(self) -> None:
        exits.unregister(self._stop)
        self.native.stop_log()
        self._with_operators.close()
        self.native.stop()
        self.sees_operators = False
        unobserved.adjust_depth = None

    def _forget_parent(self) -> None:
        self._users, self._consume, self._draining = 0, None, threading.Lock()

    def use_simulator(self) -> None:
        """Its memory is the host's, so from now on the tap reads the indices of indexed operators."""
        from pytest_gpucheck.device.simulator.library import native as simulator

        self.native.use_simulator(ctypes.CDLL(simulator.__spec__.origin).simulator_at_each_replay)

    def problem(self) -> str:
        """Why events may have been missed since the last call, or ""."""
        if not self.native.has_trace() or "torch.cuda._sanitizer" in sys.modules:
            return SANITIZER_IS_ON
        fault = self.native.take_fault().decode(errors="replace").partition("\n")[0]
        return fault and f"a fault in gpucheck's tap, not in the test: {fault}"

    # Events

    def start_log(self, consume: Callable[[bytes], None]) -> None:
        """`consume` gets packed events in order, from any thread but one at a time. It must not raise."""
        self._consume = consume
        self.native.forget_pinned()
        self.native.start_log(self._on_full)

    def stop_log(self) -> None:
        self.native.stop_log()
        self._consume = None

    def drain(self) -> None:
        with self._draining:
            first = ctypes.c_void_p()
            if (size := self.native.take(first)) and self._consume:
                self._consume(ctypes.string_at(first, size))
            if self.native.layouts_need_sweep():
                self.native.sweep_layouts(*_as_array(list(self.layouts_in_use())))

    def _drain_in_background(self) -> None:
        collector.hold_off()
        try:
            self.drain()
        finally:
            collector.let_go()

    def drained(self) -> contextlib.AbstractContextManager[object]:
        """Inside, the consumer has had every event before this call, and gets no more."""
        self.drain()
        return self._draining

    def log(self, kind: int, stream: int = HOST, subject: int = 0) -> None:
        self.native.log(kind, stream, subject)

    def stream_id(self, stream: torch.cuda.Stream) -> int:
        return int(self.native.stream_id(stream.device_index, stream.cuda_stream))

    def is_pinned(self, address: int) -> bool:
        """Unlike `Tensor.is_pinned`, no operator that a dispatch mode of the user's would see."""
        return bool(self.native.is_pinned(address))

    def current_stream(self) -> int:
        return self.stream_id(torch.cuda.current_stream())

    def operator_id(self, *names: str) -> int:
        """For `touch`: the name of something that bypasses the dispatcher, then those of its arguments."""
        if names not in self._operators:
            self._operators[names] = self.native.operator_id("\n".join(names).encode(errors="replace"))
        return self._operators[names]

    def touch(self, kind: int, op: int, argument: int, tensor: torch.Tensor, exports: bool = False) -> None:
        """An access on the current stream, or by the host if the tensor is pinned.

        With `exports`, another library keeps an array over these bytes.
        """
        with torch._C.DisableTorchFunction():
            self.native.touch_tensor(kind, op, argument, tensor._cdata, exports)

    @contextlib.contextmanager
    def as_kernel(self, device: int, handle: int) -> Iterator[None]:
        """Inside, this thread's accesses are on that stream, even those to pinned memory."""
        self.native.touch_as_kernel(self.native.stream_id(device, handle))
        try:
            yield
        finally:
            self.native.touch_as_kernel(HOST)

    def touch_storage(self, kind: int, op: int, storage: torch.UntypedStorage, size: int) -> None:
        """An access to its first bytes."""
        self.native.touch_storage(kind, op, storage._cdata, size)

    def touch_part(
        self,
        kind: int,
        op: int,
        argument: int,
        tensor: torch.Tensor,
        address: int,
        sizes: Sequence[int],
        byte_strides: Sequence[int],
    ) -> None:
        if base := tensor.untyped_storage().data_ptr():
            layout = _layout(self._header(tensor), sizes, byte_strides)
            self.native.touch(kind, op, argument, base, address, *_as_array(layout))

    def touch_host(
        self, kind: int, op: int, address: int, item_size: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> None:
        layout = _layout((-1, -1, item_size), sizes, strides)
        self.native.touch(kind, op, 0, address, address, *_as_array(layout))

    def touch_runs(
        self,
        kind: int,
        op: int,
        argument: int,
        runs: NDArray[np.int64],
        tensor: torch.Tensor | None = None,
        *,
        pinned: bool = False,
    ) -> None:
        """Each run is an address and an end. `tensor` is the one that a report names."""
        if tensor is None:
            layout = _layout((-1 if pinned else torch.cuda.current_device(), -1, 1), (), ())
        else:
            strides = [stride * tensor.element_size() for stride in tensor.stride()]
            layout = _layout(self._header(tensor), tensor.size(), strides)
        runs = np.ascontiguousarray(runs, np.int64)
        self.native.touch_runs(kind, op, argument, runs.ctypes.data, runs.size // 2, *_as_array(layout))

    def _header(self, tensor: torch.Tensor) -> tuple[int, int, int]:
        return tensor.get_device(), self.native.introduce(tensor._cdata), tensor.element_size()

    # What the numbers in events stand for

    def now(self) -> int:
        return int(self.native.next_tick())

    def live_blocks(self, since: int = 0) -> list[LiveBlock]:
        """The blocks of device memory allocated after the tick `since`, except our own."""
        numbers = native.Numbers()
        count = self.native.live_blocks(since, numbers)
        rows = zip(*[iter(numbers[:count])] * len(LiveBlock._fields), strict=True)
        return list(map(_as_live_block, rows))

    def frames(self, site: int) -> Iterator[tuple[str, int, str]]:
        file, function, index = ctypes.c_wchar_p(), ctypes.c_wchar_p(), 0
        while line := self.native.read_site(site, index, file, function):
            yield file.value or "", line, function.value or ""
            index += 1

    def stack(self, site: int, sources: Sources) -> tuple[Location, ...]:
        """The user's frames, innermost first; failing those, the nearest of a library's, if any."""
        return sources.stack(self.frames(site))

    def stream_count(self) -> int:
        return int(self.native.stream_count())

    def stream_devices(self) -> Sequence[int]:
        """The device of each stream so far."""
        self._devices += [self.stream(new).device for new in range(len(self._devices), self.stream_count())]
        return self._devices

    def stream(self, stream: int) -> Stream:
        numbers = (ctypes.c_int64 * 4)()
        self.native.read_stream(stream, numbers)
        return Stream(*numbers)

    def operator(self, op: int) -> Operator:
        name, *arguments = self.native.read_operator(op).decode().split("\n")
        return Operator(name, tuple(arguments))

    def layout(self, layout: int) -> Layout:
        numbers = native.Numbers()
        count = self.native.read_layout(layout, numbers)
        device, dtype, item_size, rank = numbers[:4]
        shape, part, after = numbers[4 : 4 + 2 * rank], None, 4 + 2 * rank
        if after < count:
            runs = after + 1 + 2 * numbers[after]
            packed = ctypes.string_at(ctypes.addressof(numbers.contents) + 8 * runs, 8 * (count - runs))
            part = Part(packed, _pairs(numbers[after + 1 : runs]))
        name = self.native.dtype_name(dtype).decode()
        return Layout(tuple(shape[::2]), tuple(shape[1::2]), item_size, name, device, part)

    @property
    def replayed_parts(self) -> dict[tuple[int, int], Event]:
        """For `Observer.replay` on the simulator: what the graph's indexed operators selected this time.

        The key is the tick and the arguments of the captured READ_SOME or WRITE_SOME. The value has the kind,
        start and layout; its kind is NOTHING if nothing was selected.
        """
        first = ctypes.c_void_p()
        size = self.native.read_replayed(first)
        rows = map(Event._make, ROW.iter_unpack(ctypes.string_at(first, size) if size else b""))
        return {(row.tick, row.arguments): row for row in rows}
