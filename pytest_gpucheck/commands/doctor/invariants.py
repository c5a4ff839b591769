"""What every working CUDA context does, real or simulated, after the tests of Caffe2's CUDAContext."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from pytest_gpucheck.api.probes import Probe, Skipped, require
from pytest_gpucheck.device import simulator

T = TypeVar("T")
_MIB = 1 << 20
_STREAMS_IN_POOL = 32
_THREAD_TIMEOUT = 60  # Seconds.

_DRIVER = "Run nvidia-smi: check that the driver suits torch.version.cuda, and that the GPU has memory free."
_PATCHED = (
    "Something has replaced a part of torch.cuda. Look at LD_PRELOAD, sitecustomize and .pth files, "
    "or reinstall torch."
)
_ALLOCATOR = "Unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, and remove any pluggable allocator."
_BLAS = "Make sure that the cuBLAS which torch was built for is the one loaded: look at LD_LIBRARY_PATH."


def _another(device: int) -> int:
    if torch.cuda.device_count() < 2:
        raise Skipped("it needs two devices")
    return (device + 1) % torch.cuda.device_count()


def _in_two_live_threads(function: Callable[[], T]) -> list[T]:
    """Both are alive at once: a thread that has ended hands its handles on to the next."""
    together = threading.Barrier(2, timeout=_THREAD_TIMEOUT)

    def run() -> T:
        try:
            return function()
        finally:
            together.wait()

    with ThreadPoolExecutor(2) as pool:
        return [future.result() for future in [pool.submit(run), pool.submit(run)]]


def allocation_works(device: int) -> None:
    sent = torch.arange(10.0)
    tensor = sent.to(f"cuda:{device}")
    require(tensor.data_ptr() != 0, "ten floats got a null pointer")
    require(tensor.device.index == device, f"they were put on {tensor.device}")
    require(tensor.cpu().tolist() == sent.tolist(), "they came back changed")


def current_device_follows(device: int) -> None:
    upwards = list(range(torch.cuda.device_count()))
    for index in (*upwards, *reversed(upwards), device):
        torch.cuda.set_device(index)
        current = torch.cuda.current_device()
        require(current == index, f"after set_device({index}) the current device is {current}")


def pool_reuses_memory(device: int) -> None:
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        raise Skipped("PYTORCH_NO_CUDA_MEMORY_CACHING is set")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise Skipped(f"the allocator backend is {backend}")

    def allocate(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")

    address = allocate(_MIB).data_ptr()
    again = allocate(_MIB)
    require(again.data_ptr() == address, "a freed 1 MiB block was not used again")
    require(allocate(2 * _MIB).data_ptr() != address, "a 2 MiB block got the address of a live one")
    segments = torch.cuda.memory_snapshot()
    owners = [s["device"] for s in segments if s["address"] <= address < s["address"] + s["total_size"]]
    require(owners == [device], f"the block belongs to the devices {owners}")
    del again
    with torch.cuda.stream(torch.cuda.Stream()):
        require(allocate(_MIB).data_ptr() != address, "another stream got a block that this one had freed")


def current_stream_is_stable(device: int) -> None:
    require(torch.cuda.current_stream() == torch.cuda.current_stream(), "two calls gave two streams")
    with torch.cuda.stream(chosen := torch.cuda.Stream()):
        require(torch.cuda.current_stream() == chosen, "the stream that was set is not current")
    require(
        torch.cuda.current_stream() == torch.cuda.default_stream(), "the default stream did not come back"
    )


def stream_survives_another_device(device: int) -> None:
    other = _another(device)
    with torch.cuda.stream(chosen := torch.cuda.Stream()):
        with torch.cuda.stream(torch.cuda.Stream(other)):
            require(torch.cuda.current_device() == other, "a stream did not select its device")
        require(torch.cuda.current_stream() == chosen, f"the stream changed during a visit to cuda:{other}")


def new_streams_differ(device: int) -> None:
    streams = [torch.cuda.Stream() for _ in range(_STREAMS_IN_POOL + 1)]
    handles = [stream.cuda_stream for stream in streams]
    require(streams[0] != streams[1], "two new streams are the same")
    require(torch.cuda.default_stream() not in streams and all(handles), "a new stream is the default one")
    require(len(set(handles)) == _STREAMS_IN_POOL, f"the pool has {len(set(handles))} streams, not 32")
    require(streams[-1] == streams[0], "the 33rd stream is not the first again")


def devices_have_own_streams(device: int) -> None:
    other = _another(device)
    # Every default stream has the raw handle 0, so the objects are compared.
    require(
        torch.cuda.default_stream(device) != torch.cuda.default_stream(other), "the default streams are equal"
    )
    require(torch.cuda.Stream(device) != torch.cuda.Stream(other), "new streams of two devices are equal")


def threads_have_own_streams(device: int) -> None:
    def set_own_stream() -> tuple[int, torch.Stream, torch.Stream]:
        at_start = torch.cuda.current_device(), torch.cuda.current_stream(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
        return *at_start, torch.cuda.current_stream(device)

    with torch.cuda.stream(chosen := torch.cuda.Stream()):
        first, second = _in_two_live_threads(set_own_stream)
        require(
            torch.cuda.current_stream() == chosen, "a stream set in another thread is current in this one"
        )
    expected = (0, torch.cuda.default_stream(device))
    require(first[:2] == second[:2] == expected, "a thread did not start on cuda:0 and the default stream")
    require(first[2] != second[2], "two threads that set two streams have the same one")


def blas_handle_per_thread(device: int) -> None:
    def handle() -> int:
        with torch.cuda.device(device):
            return int(torch.cuda.current_blas_handle())

    own = handle()
    require(own != 0 and handle() == own, "two calls gave two handles")
    require(len({own, *_in_two_live_threads(handle)}) == 3, "two live threads share a handle")


def blas_handle_per_device(device: int) -> None:
    own = torch.cuda.current_blas_handle()
    with torch.cuda.device(_another(device)):
        require(torch.cuda.current_blas_handle() != own, "two devices share a handle")


def blas_handle_follows_stream(device: int) -> None:
    if simulator.is_installed():
        raise Skipped("the simulated GPU has no cuBLAS")
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            handle, bound = ctypes.c_void_p(torch.cuda.current_blas_handle()), ctypes.c_void_p()
            status = _cublas_get_stream()(handle, ctypes.byref(bound))
            require(status == 0, f"cublasGetStream returned {status}")
            require((bound.value or 0) == stream.cuda_stream, "the handle is bound to another stream")


def _cublas_get_stream() -> Callable[..., int]:
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for library in (None, *sorted(path for path in mapped if "/libcublas.so" in path)):
        if function := getattr(ctypes.CDLL(library), "cublasGetStream_v2", None):
            return function  # type: ignore[no-any-return]
    raise Skipped("this torch has no cuBLAS that can be called from outside")


def generator_per_device(device: int) -> None:
    own = torch.cuda.default_generators[device]
    require(own.device == torch.device("cuda", device), f"its generator is on {own.device}")
    for other, generator in enumerate(torch.cuda.default_generators):
        if other != device:
            seed = generator.initial_seed()
            own.manual_seed(seed ^ 1)
            require(generator.initial_seed() == seed, f"seeding it also seeds cuda:{other}")


_INVARIANTS: tuple[tuple[str, Callable[[int], None], str], ...] = (
    ("memory can be allocated, written and read", allocation_works, _DRIVER),
    ("the current device follows set_device", current_device_follows, _DRIVER),
    ("the pool reuses a freed block, on its own stream", pool_reuses_memory, _ALLOCATOR),
    ("the current stream is stable", current_stream_is_stable, _PATCHED),
    ("the current stream survives a visit to another device", stream_survives_another_device, _PATCHED),
    ("new streams differ, from a pool of 32", new_streams_differ, _PATCHED),
    ("each device has its own streams", devices_have_own_streams, _PATCHED),
    ("each thread has its own current stream", threads_have_own_streams, _PATCHED),
    ("each thread has its own cuBLAS handle", blas_handle_per_thread, _BLAS),
    ("each device has its own cuBLAS handle", blas_handle_per_device, _BLAS),
    ("the cuBLAS handle is bound to the current stream", blas_handle_follows_stream, _BLAS),
    ("the device has its own random generator", generator_per_device, _PATCHED),
)


def probes(device: int) -> Iterator[Probe]:
    def on_device(invariant: Callable[[int], None]) -> None:
        with torch.cuda.device(device):
            invariant(device)

    for claim, invariant, advice in _INVARIANTS:
        yield Probe(f"cuda:{device}: {claim}", functools.partial(on_device, invariant), advice)
