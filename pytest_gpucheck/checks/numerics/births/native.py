"""Loads the native screen, and turns what it hands over into plain data."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_gpucheck.checks.numerics.births.calls import Kinds, Operand
from pytest_gpucheck.checks.numerics.births.operators import Trait
from pytest_gpucheck.instrument.build import build, load_module
from pytest_gpucheck.instrument.headers import c_constants, header

_DTYPES = {
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
}
# The value of each byte, in the formats that NumPy lacks.
_FLOAT8 = {
    name: torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()
    for name, dtype in vars(torch).copy().items()  # An operator may import a further part of torch.
    if name.startswith("float8_")
}


@functools.cache
def module() -> Any:
    enums = {"numerics_enums.h": header("numerics", c_constants(Kinds), c_constants(Trait))}
    return load_module("gpucheck_screen", build("screen", [Path(__file__).parents[1] / "native"], enums))


def operand(fields: tuple[Any, ...]) -> Operand:
    name, position, scalar_type, shape, device, kinds, tag, *flags, handle = fields
    readable, read, uninitialised, perhaps_filled, covers_storage = map(bool, flags)
    dtype = _DTYPES.get(scalar_type, scalar_type.lower())
    return Operand(
        *(name, position, dtype, shape, device, Kinds(kinds), tag),
        *(readable, read, uninitialised, perhaps_filled, covers_storage),
        values=functools.partial(_values, handle, dtype, shape),
        set_tag=functools.partial(module().set_tag, handle),
    )


def operands_in(value: object) -> list[Operand]:
    """The tensors in a value, or in its nested lists and tuples, as they are now."""
    if isinstance(value, list | tuple):
        return [found for item in value for found in operands_in(item)]
    if not isinstance(value, torch.Tensor):
        return []
    while torch._C._functorch.is_functorch_wrapped_tensor(value):
        value = torch._C._functorch.get_unwrapped(value)
    with torch._C.DisableTorchFunction():
        return [operand(module().describe(value._cdata))]


def _values(handle: object, dtype: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
    if (elements := module().elements(handle)) is None:
        return None
    data, strides = elements
    if (flat := _decode(data, dtype)) is None:
        return None
    return np.lib.stride_tricks.as_strided(flat, shape, [stride * flat.itemsize for stride in strides])


def _decode(data: bytes, dtype: str) -> NDArray[Any] | None:
    """NumPy lacks the small formats. bfloat16 is the upper half of a float32."""
    if dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in _FLOAT8:
        return _FLOAT8[dtype][np.frombuffer(data, np.uint8)]
    if dtype == "complexhalf":
        return np.frombuffer(data, np.float16).astype(np.float32).view(np.complex64)
    return np.frombuffer(data, dtype) if dtype in np.sctypeDict else None
