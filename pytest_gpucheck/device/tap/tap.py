"""The process's one tap, which the checks share."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.device import unobserved
from pytest_gpucheck.device.events import HOST, Layout, Operator, Stream
from pytest_gpucheck.device.tap import native, self_test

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


class Tap:
    def __init__(self) -> None:
        self.native = native.load()
        self._users = 0
        self.sees_operators = False
        self._consume: Callable[[bytes], None] | None = None
        self._on_full = native.Callback(self.drain)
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
            atexit.register(self._stop)  # Callbacks read Python's frames, so they must end before it does.
        self._users += 1
        if operators and not self.sees_operators:
            self.native.see_operators()
            self.sees_operators = True

    def release(self) -> None:
        if self._users == 1:
            self._stop()
        self._users = max(self._users - 1, 0)

    def _stop(self) -> None:
        atexit.unregister(self._stop)
        self.native.stop_log()
        self.native.stop()
        self.sees_operators = False
        unobserved.adjust_depth = None

    def _forget_parent(self) -> None:
        self._users, self._consume, self._draining = 0, None, threading.Lock()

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
        with self.drained():
            pass

    @contextlib.contextmanager
    def drained(self) -> Iterator[None]:
        """Inside, the consumer has had every event so far, and gets no more."""
        with self._draining:
            first = ctypes.c_void_p()
            if (size := self.native.take(first)) and self._consume:
                self._consume(ctypes.string_at(first, size))
            yield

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

    def touch(self, kind: int, op: int, argument: int, tensor: torch.Tensor) -> None:
        """An access on the current stream, or by the host if the tensor is pinned."""
        if (tensor.is_cuda or tensor.is_cpu) and tensor.layout is torch.strided and tensor.numel():
            item = tensor.element_size()
            strides = [stride * item for stride in tensor.stride()]
            self.touch_part(kind, op, argument, tensor, tensor.data_ptr(), tensor.size(), strides)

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
        header = (tensor.get_device(), self.native.dtype_of(tensor._cdata), tensor.element_size())
        base = tensor.untyped_storage().data_ptr()
        self._touch(kind, op, argument, base, address, header, sizes, byte_strides)

    def touch_host(
        self, kind: int, op: int, address: int, item_size: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> None:
        self._touch(kind, op, 0, address, address, (-1, -1, item_size), sizes, strides)

    def _touch(
        self,
        kind: int,
        op: int,
        argument: int,
        base: int,
        address: int,
        header: Sequence[int],
        sizes: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        numbers = [*header, *(number for pair in zip(sizes, strides, strict=True) for number in pair)]
        if base:
            array = (ctypes.c_int64 * len(numbers))(*numbers)
            self.native.touch(kind, op, argument, base, address, array, len(numbers))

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
        return tuple(sources.locate(*frame) for frame in self.frames(site))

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
        device, dtype, item_size, *shape = numbers[:count]
        name = self.native.dtype_name(dtype).decode()
        return Layout(tuple(shape[::2]), tuple(shape[1::2]), item_size, name, device)

    def forget_layouts(self) -> None:
        self.native.forget_layouts()


@functools.cache
def the_tap() -> Tap:
    tap = Tap()
    self_test.on_host(tap)
    return tap


@contextlib.contextmanager
def open_tap(operators: bool = True) -> Iterator[Tap]:
    """Raises CannotStart. The device must have been chosen."""
    tap = the_tap()
    tap.acquire(operators)
    try:
        yield tap
    finally:
        tap.release()
