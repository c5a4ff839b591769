"""Makes a launch of the user's own kernel one call. Only the simulator knows which elements it touched."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from pytest_gpucheck.checks.numerics.births import native
from pytest_gpucheck.checks.numerics.births.calls import Call, Kinds, Operand, union
from pytest_gpucheck.device.kernel_events import NonFiniteResult, Screened
from pytest_gpucheck.device.observer import Observer


def _operands(tensors: Iterable[Screened]) -> tuple[Operand, ...]:
    operands = []
    for name, tensor, kinds in tensors:
        for operand in native.operands_in(tensor):
            own = operand.kinds if kinds is None else Kinds(kinds)
            operands.append(replace(operand, name=name, kinds=own, read=True, uninitialised=False))
    return tuple(operands)


class Kernels(Observer):
    def __init__(self, judge: Callable[[Call], None]) -> None:
        self._judge = judge

    def non_finite(self, result: NonFiniteResult) -> None:
        # The kernel may have overwritten what it stored first.
        outputs = _operands(
            one._replace(
                kinds=one.kinds and one.kinds & union(x.kinds for x in native.operands_in(one.tensor))
            )
            for one in result.outputs
        )
        # Kernels store either infinity on purpose, as a mask or as the start of a maximum.
        numbers = [("a constant", math.inf), *[("a constant", math.nan)] * result.has_nan_constant]
        self._judge(Call(result.title, _operands(result.inputs), outputs, tuple(numbers)))
