"""NCCL's reduce operations."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.distributed import host
from pytest_gpucheck.device.simulator.distributed.bindings import c10d, replace_method

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


class _Running(threading.local):
    """For the versions of torch in which a kernel written in Python cannot read PREMUL_SUM's factor."""

    reduce_op: Any = None


_running = _Running()


def _factor(boxed: Any) -> Any:
    reduce_op = c10d.ReduceOp.unbox(boxed) if hasattr(c10d.ReduceOp, "unbox") else _running.reduce_op
    if reduce_op is None:
        raise NotSimulated("ReduceOp.PREMUL_SUM in a functional collective")
    factor = reduce_op.__getstate__()[1]
    return host.alias(factor).item() if isinstance(factor, Tensor) else factor


def reduction(boxed: Any, dtype: torch.dtype) -> Callable[[list[Tensor]], Tensor]:
    """In the order of the ranks, so that all get the same bits."""
    name = c10d.ReduceOp.RedOpType(boxed.op()).name
    if name not in (*_COMBINE, "AVG", "PREMUL_SUM"):
        raise ValueError(f"Cannot use ReduceOp.{name} with NCCL")
    if name == "AVG" and dtype is torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    factor = _factor(boxed) if name == "PREMUL_SUM" else None

    def reduce(parts: list[Tensor]) -> Tensor:
        if dtype.is_floating_point and dtype.itemsize < 4:
            parts = [part.float() for part in parts]
        if factor is not None:
            parts = [part * factor for part in parts]
        total = functools.reduce(_COMBINE.get(name, torch.add), parts)
        if name == "AVG":
            is_integer = not (dtype.is_floating_point or dtype.is_complex)
            total = total.div(len(parts), rounding_mode="trunc" if is_integer else None)
        return total.to(dtype)

    return reduce


def _note_reduce_op(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    given = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
    _running.reduce_op = next((value for value in given if type(value) is c10d.ReduceOp), None)
    try:
        return original(group, *args, **kwargs)
    finally:
        _running.reduce_op = None


def install() -> None:
    if not hasattr(c10d.ReduceOp, "unbox"):
        for name in [name for name in vars(c10d.ProcessGroup) if "reduce" in name and "__" not in name]:
            replace_method(c10d.ProcessGroup, name, _note_reduce_op)
