"""libdevice's functions, which Triton's interpreter lacks, computed by torch on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.language.extra import libdevice as portable
from triton.language.extra.cuda import libdevice as cuda
from triton.runtime import interpreter

from pytest_gpucheck.device.gaps import NotSimulated

_SAME_IN_TORCH = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2
    expm1 floor fmod hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt
    tan tanh trunc""".split()  # noqa: SIM905
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH},
    **{f"fast_{name}f": getattr(torch, name) for name in ("cos", "exp", "log", "log2", "pow", "sin", "tanh")},
    **dict.fromkeys(("div_rn", "fast_dividef"), torch.div),
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "fma": lambda x, y, z: x * y + z,
    "llrint": lambda x: x.round().long(),
    "round": lambda x: (x + x.sign() / 2).trunc(),  # Halves go away from zero.
    "sqrt_rn": torch.sqrt,
}


def _compute(name: str, arguments: tuple[Any, ...]) -> Any:
    if name not in _FUNCTIONS:
        raise NotSimulated(f"libdevice.{name} in Triton kernels")
    operands = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
    wide = [x.to(tl.float32) if x.dtype == tl.bfloat16 else x for x in operands]
    result = _FUNCTIONS[name](*(torch.from_numpy(numpy.array(x.handle.data)) for x in wide)).numpy()
    kind = {"bool": tl.int1}.get(result.dtype.name) or getattr(tl, result.dtype.name)
    is_block = any(x.type.is_block() for x in operands)
    return tl.tensor(
        interpreter.TensorHandle(result, kind), tl.block_type(kind, list(result.shape)) if is_block else kind
    )


def _interpreted(original: FunctionType) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("_semantic", interpreter.interpreter_semantic) is not interpreter.interpreter_semantic:
            return original(*args, **kwargs)  # Torch runs Triton's compiler to find what a kernel writes.
        return _compute(original.__name__, args)

    return function


def install() -> None:
    for module in (portable, cuda):
        for name, member in list(vars(module).items()):
            if isinstance(member, FunctionType) and member.__module__ == module.__name__:
                setattr(module, name, _interpreted(member))
