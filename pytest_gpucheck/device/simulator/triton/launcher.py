"""Takes the place of the launcher that Triton would build for NVIDIA's driver."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from triton.compiler.compiler import CompiledKernel
from triton.runtime import _allocation

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.kernel_launch import KernelFailed, launch
from pytest_gpucheck.device.simulator.kernel_memory import allocation_at
from pytest_gpucheck.device.simulator.ptx import Kernel, Module
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.dynamo import never_compiled

_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)
_FLOATS: dict[str, Callable[[float], bytes]] = {
    "fp16": lambda value: struct.pack("<e", value if not abs(value) >= 65520 else value * float("inf")),
    "bf16": lambda value: bytes(ctypes.c_float(value))[2:],
    "fp32": lambda value: bytes(ctypes.c_float(value)),
    "f32": lambda value: bytes(ctypes.c_float(value)),
    "fp64": lambda value: bytes(ctypes.c_double(value)),
}


def flattened(arguments: Iterable[tuple[tuple[str, Any], Any]]) -> Iterator[tuple[str, str, Any]]:
    """The name, type and value of each of the kernel's parameters, from its signature and arguments."""
    for (name, kind), value in arguments:
        if isinstance(kind, tuple):
            yield from flattened(
                zip(((f"{name}.{at}", one) for at, one in enumerate(kind)), value, strict=True)
            )
        elif kind.startswith("tensordesc"):  # Before sm_90, a descriptor is a pointer and some numbers.
            sizes = [*value.shape, *value.strides]
            options = [value.padding == "nan"] if hasattr(value, "padding") else []
            options += [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
            yield name, "*", value.base
            yield from ((name, "i64", number) for number in (*sizes, *options, *sizes))
        elif kind != "constexpr":
            yield name, kind, value


def tensor_in(value: object) -> torch.Tensor | None:
    """Also that of a descriptor, or of a reinterpreted tensor."""
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return tensor if isinstance(tensor, torch.Tensor) else None


def _address_of(pointer: Any) -> int:
    return int(pointer.data_ptr() if hasattr(pointer, "data_ptr") else pointer or 0)


class Launcher:
    text: str | None = None  # The kernel's PTX.

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = list(source.signature.items()), metadata
        self._title = f"Triton kernel {metadata.name}"

    @functools.cached_property
    def _kernel(self) -> Kernel:
        if self.text is None:
            raise NotSimulated("a Triton kernel whose PTX was not kept, as with TRITON_STORE_BINARY_ONLY")
        return Module(self.text).kernel(self._metadata.name)

    def __call__(self, x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
        __tracebackhide__ = True
        _function, _packed, about, on_enter, on_exit, *arguments = rest
        grid, metadata, kernel = (int(x), int(y), int(z)), self._metadata, self._kernel
        programs, scratch = grid[0] * grid[1] * grid[2], None
        if size := programs * metadata.global_scratch_size:
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream)
        with unobserved():
            parameters, tensors = self._encode(arguments)
            parameters += [_address_of(scratch).to_bytes(8, "little"), bytes(8)]
        if on_enter is not None:
            on_enter(about)
        if programs > 0:
            if any(not 0 < size <= most for size, most in zip(grid, _MOST_PROGRAMS, strict=True)):
                raise RuntimeError("Triton Error [CUDA]: invalid argument")
            block, parameters = (32 * metadata.num_warps, 1, 1), parameters[: len(kernel.parameter_sizes)]
            try:
                launch(kernel, grid, block, metadata.shared, parameters, stream or 0, self._title, tensors)
            except KernelFailed as failure:
                raise torch.AcceleratorError(f"CUDA error: {failure}") from None
        if on_exit is not None:
            on_exit(about)

    def _encode(self, arguments: list[Any]) -> tuple[list[bytes], dict[int, tuple[str, torch.Tensor]]]:
        __tracebackhide__ = True
        parameters, tensors = [], {}
        for position, (name, kind, value) in enumerate(
            flattened(zip(self._signature, arguments, strict=True))
        ):
            if kind in _FLOATS:
                parameters.append(_FLOATS[kind](value))
                continue
            number = _address_of(value) if kind[0] == "*" else int(value)
            parameters.append((number % 2**64).to_bytes(8, "little"))
            if kind[0] == "*" and (tensor := tensor_in(value)) is not None:
                if number and not tensor.is_cuda and not allocation_at(number):
                    raise ValueError(
                        f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
                    )
                tensors[position] = (name, tensor)
        return parameters, tensors


def install() -> None:
    load = CompiledKernel._init_handles

    def load_with_text(compiled: Any) -> None:
        if compiled.module is None:
            load(compiled)
            if isinstance(compiled.run, Launcher):
                compiled.run.text = compiled.asm.get("ptx")

    CompiledKernel._init_handles = never_compiled(load_with_text, callees=True)
    never_compiled(Launcher.__call__, callees=True)
