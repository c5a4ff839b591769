"""Triton's interpreter keeps a bfloat16 as 16 bits, and would compute with them as with an integer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _is_narrow(value: object) -> bool:
    return (
        isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16 and value.data.dtype == "uint16"
    )


def _widen(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    return TensorHandle((value.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)


def _narrow(data: Any) -> Any:
    """Rounds to the nearest, ties to even."""
    wide = numpy.array(data, numpy.float32)
    bits = wide.view(numpy.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(numpy.where(numpy.isnan(wide), 0x7FC0, rounded).astype(numpy.uint16), tl.bfloat16)


def _in_float32(operation: Callable[..., Any], *, narrows: bool = True) -> Callable[..., Any]:
    @functools.wraps(operation)
    def run(*args: Any) -> Any:
        if not any(map(_is_narrow, args)):
            return operation(*args)
        result = operation(*map(_widen, args))
        return _narrow(result.data) if narrows and result.data.dtype.kind == "f" else result

    return run


def _casting(cast: Callable[..., Any]) -> Callable[..., Any]:
    def run(builder: Any, source: Any, target: Any) -> Any:
        source = _widen(source)
        return _narrow(source.data) if target.scalar == tl.bfloat16 else cast(builder, source, target)

    return run


def _reducing(apply: Callable[..., Any]) -> Callable[..., Any]:
    def run(operation: Any, inputs: Any) -> Any:
        if not isinstance(inputs, tuple) or not any(_is_narrow(tensor.handle) for tensor in inputs):
            return apply(operation, inputs)
        results = apply(operation, tuple(x.to(tl.float32) if _is_narrow(x.handle) else x for x in inputs))
        return tuple(result.to(x.dtype) for result, x in zip(results, inputs, strict=True))

    return run


def install() -> None:
    builder = InterpreterBuilder
    builder.get_bf16 = lambda self, value: _narrow([value])
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        setattr(builder, name, _in_float32(getattr(builder, name)))
    builder.create_dot = _in_float32(builder.create_dot, narrows=False)
    builder.cast_impl = _casting(builder.cast_impl)
    reduction = interpreter.ReduceScanOpInterface
    reduction.apply = _reducing(reduction.apply)
