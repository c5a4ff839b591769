"""Turns a birth into a finding: what the call got, what it returned, and the likely cause."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.checks.numerics.births.calls import Call, Kinds, Operand
from pytest_gpucheck.checks.numerics.births.causes import Circumstances, likely_cause

_SHOWN_INPUTS = 6


@dataclass(frozen=True)
class Place:
    stack: tuple[Location, ...]  # Never empty. In backward, where the node was made.
    step: Hashable = None
    module: str = ""
    node: str = ""  # The autograd node, in backward.
    in_optimizer: bool = False
    elementwise: bool = False

    @property
    def location(self) -> Location:
        return self.stack[0]


def describe(call: Call, place: Place) -> Finding:
    is_nan = bool(call.made & Kinds.NAN)
    output = next(x for x in call.outputs if x.kinds & (Kinds.NAN if is_nan else Kinds.INF))
    what = "NaN" if is_nan else "-Inf" if output.kinds == Kinds.MINUS_INF else "Inf"
    with np.errstate(all="ignore"):
        values = output.values()
        assert values is not None
        bad = np.isnan(values) if is_nan else np.isinf(values)
        count = int(bad.sum())
        index = tuple(int(i) for i in np.unravel_index(int(bad.argmax()), bad.shape))
        inputs = call.read[:_SHOWN_INPUTS]
        arrays = [x.values() if x.readable else None for x in inputs]
        there = [_element(array, output.shape, index) if place.elementwise else None for array in arrays]
        lines = [_input_line(*parts) for parts in zip(inputs, arrays, there, strict=True)]
    why, fix = likely_cause(Circumstances(call, output, is_nan, tuple(there), place.node, place.in_optimizer))

    where = f", the first at [{', '.join(map(str, index))}]" if index else ""
    result = f"The result: {output}, with {what} in {count} of {bad.size} elements{where}"
    numbers = [f"{name}: {number:g}" for name, number in call.numbers if name in _SHOWN_NUMBERS]
    inside = f" in {place.module}" if place.module else ""
    if place.node:
        message = f"the gradient of {place.location} is {what}, after a finite loss ({place.node}{inside})"
        title = f"Made by {call.name} in {place.node}, the backward of a call{inside} at"
    else:
        message = f"{place.location} makes {what} in {output.dtype} ({call.name}{inside})"
        title = f"Made by {call.name}{inside} at"
    return Finding(
        "nan" if is_nan else "overflow",
        message,
        place.location,
        (Evidence(title, place.stack), Evidence("\n    ".join([result, *lines, *numbers]))),
        why,
        fix,
        details={
            "call": call.name,
            "node": place.node,
            "module": place.module,
            "dtype": output.dtype,
            "shape": list(output.shape),
            "elements": count,
            "first_index": list(index),
        },
    )


_SHOWN_NUMBERS = ("self", "other", "exponent", "scalar", "value", "eps")


def _element(array: NDArray[Any] | None, shape: tuple[int, ...], index: tuple[int, ...]) -> float | None:
    if array is None or np.iscomplexobj(array):
        return None
    try:
        return float(np.broadcast_to(array, shape)[index])
    except ValueError:
        return None


def _input_line(operand: Operand, array: NDArray[Any] | None, there: float | None) -> str:
    if array is None:
        state = "not finite" if operand.kinds else "finite"
        return (
            f"{operand.label}: {operand}, {f'{state} until overwritten' if operand.readable else 'not read'}"
        )
    if not array.shape:
        return f"{operand.label}: {array.item():.6g}"
    finite = array[np.isfinite(array)]
    if np.iscomplexobj(finite):
        finite = np.abs(finite)
    facts = [] if there is None else [f"{there:.6g} there"]
    if finite.size:
        low, high, mean = float(finite.min()), float(finite.max()), float(finite.mean(dtype=np.float64))
        facts.append(f"min {low:.6g}, max {high:.6g}, mean {mean:.6g}")
    counts = {"zero": finite == 0, "NaN": np.isnan(array), "infinite": np.isinf(array)}
    facts += [f"{count} {kind}" for kind, found in counts.items() if (count := int(found.sum()))]
    return "; ".join([f"{operand.label}: {operand}", *facts])
