"""Turns one kernel into the machine's few instructions. Calls are inlined, and packed forms are split."""

from __future__ import annotations

from pytest_gpucheck.device.simulator.ptx.lowering import (
    control,
    conversions,
    floats,
    integers,
    matrices,
    transfers,
    warps,
)
from pytest_gpucheck.device.simulator.ptx.lowering.code import Code
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering
from pytest_gpucheck.device.simulator.ptx.reading import Function, Text

_RULES = [
    rule
    for part in (control, conversions, floats, integers, matrices, transfers, warps)
    for rule in part.RULES
]


def lower(text: Text, kernel: Function) -> Code:
    code = Lowering(text, _RULES).kernel(kernel)
    transfers.mark_atomics(code.instructions)
    return code
