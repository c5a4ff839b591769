"""Floating-point instructions, and comparisons of any type. Halves are computed as floats."""

from __future__ import annotations

from pytest_gpucheck.device.simulator.ptx.interface import Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Register
from pytest_gpucheck.device.simulator.ptx.lowering.conversions import (
    flushed,
    narrowed,
    pack,
    unpack,
    widened,
)
from pytest_gpucheck.device.simulator.ptx.lowering.forms import Form, bits_of, width_of
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering, Rule
from pytest_gpucheck.device.simulator.ptx.lowering.integers import as_bits, as_number
from pytest_gpucheck.device.simulator.ptx.reading import Unsupported

NARROW, PREDICATE = Width.NARROW, Width.PREDICATE
_FLOAT = r"f32|f64|b?f16(x2)?"
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_MIRRORED = {"gt": "lt", "ge": "le", "gtu": "ltu", "geu": "leu"}
_COMPARISON = r"(eq|ne|lt|le|gt|ge)u?|lo|ls|hi|hs|num|nan|and|or|xor|ftz"
_ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}
_INFINITY = {"f32": 0x7F800000, "f64": 0x7FF << 52}
_SMALLEST_NORMAL = {"f32": 1 << 23, "f64": 1 << 52}


def _parts(to: Lowering, form: Form, operands: list[str], kind: str) -> list[list[Register]]:
    """For each half of a packed type, or for the one value of any other: the operands, as f32 or f64."""
    values, single = [to.read(each, kind) for each in operands], kind.removesuffix("x2")
    parts = (
        [values] if single == kind else [[unpack(to, value, half, 16) for value in values] for half in (0, 1)]
    )
    return [[widened(to, flushed(to, form, value, single), single) for value in part] for part in parts]


def _arithmetic(to: Lowering, form: Form, operands: list[str]) -> None:
    if len(operands) > 3 and form.op not in ("fma", "mad"):
        raise Unsupported
    code, single = to.code, form.type.removesuffix("x2")
    kind, op = "f64" if single == "f64" else "f32", "fma" if form.op == "mad" else form.op
    name, width, results = f"{'oddfma' if op == 'fma' and kind != single else op}.{kind}", width_of(kind), []
    for inputs in _parts(to, form, operands[1:], form.type):
        result = code.compute(name, width, *inputs, number=form.rounding, flags=form.rounding_flags)
        if "NaN" in form:
            unordered = code.compute(f"nan.{kind}", PREDICATE, *inputs)
            result = code.compute("selp.b32", width, code.constant(0x7FFFFFFF), result, unordered)
        if limit := form.one_of("sat", "relu"):
            result = code.compute(f"{limit}.{kind}", width, result)
        results.append(flushed(to, form, result if kind == single else narrowed(to, result, single), single))
    to.write(operands[0], pack(to, results, 16))


def _compare(to: Lowering, form: Form, operands: list[str], kind: str) -> list[Register]:
    relation = _UNSIGNED.get(form.words[0], form.words[0])
    if "f" in kind:
        parts, kind = _parts(to, form, operands, kind), "f64" if kind == "f64" else "f32"
    else:
        parts = [[to.integer(each, kind) for each in operands]]
        kind = as_bits(kind) if relation in ("eq", "ne") else as_number(kind)
    name = f"{_MIRRORED.get(relation, relation)}.{kind}"
    return [
        to.code.compute(name, PREDICATE, *(part[::-1] if relation in _MIRRORED else part)) for part in parts
    ]


def _combined(to: Lowering, form: Form, results: list[Register], operands: list[str]) -> list[Register]:
    if not (logic := form.one_of("and", "or", "xor")):
        return results
    other = to.read(operands[3], "pred")
    return [to.code.compute(f"{logic}.pred", PREDICATE, result, other) for result in results]


def _set_predicate(to: Lowering, form: Form, operands: list[str]) -> None:
    targets = [target.strip() for target in operands[0].split("|")]
    results = _compare(to, form, operands[1:3], form.type)
    if len(targets) > len(results):
        results.append(to.code.compute("xor.pred", PREDICATE, results[0], to.code.constant(1, PREDICATE)))
    for target, result in zip(targets, _combined(to, form, results, operands), strict=True):
        to.write(target, result)


def _set(to: Lowering, form: Form, operands: list[str]) -> None:
    code, true = to.code, _ONE.get(form.type.removesuffix("x2"), -1)
    results = _combined(to, form, _compare(to, form, operands[1:3], form.types[1]), operands)
    values = [code.compute("selp.b32", NARROW, code.constant(true), ZERO, result) for result in results]
    to.write(operands[0], pack(to, values, 16))


def _test(to: Lowering, form: Form, operands: list[str]) -> None:
    """Each class of numbers is a range of magnitudes, but that zero counts as normal."""
    code, kind, width, bits = to.code, form.type, width_of(form.type), bits_of(form.type)
    infinity, normal = _INFINITY[kind], _SMALLEST_NORMAL[kind]
    lowest, highest = {
        "finite": (0, infinity - 1),
        "infinite": (infinity, infinity),
        "number": (0, infinity),
        "notanumber": (infinity + 1, 2 ** (bits - 1) - 1),
        "normal": (normal, infinity - 1),
        "subnormal": (1, normal - 1),
    }[form.words[0]]
    magnitude = code.compute(f"abs.{kind}", width, to.read(operands[1], kind))
    above = code.compute(f"sub.b{bits}", width, magnitude, code.constant(lowest, width))
    result = code.compute(f"le.u{bits}", PREDICATE, above, code.constant(highest - lowest, width))
    if "normal" in form:
        result = code.compute(
            "or.pred", PREDICATE, result, code.compute(f"eq.b{bits}", PREDICATE, magnitude, ZERO)
        )
    to.write(operands[0], result)


RULES = (
    Rule("add sub mul div fma mad rcp sqrt", _arithmetic, "r[nzmp]|ftz|sat|relu|approx|full", _FLOAT),
    Rule("rsqrt ex2 lg2 sin cos tanh abs neg copysign", _arithmetic, "ftz|approx", _FLOAT),
    Rule("min max", _arithmetic, "ftz|NaN", _FLOAT),
    Rule("setp", _set_predicate, _COMPARISON),
    Rule("set", _set, _COMPARISON),
    Rule("testp", _test, "finite|infinite|number|notanumber|normal|subnormal"),
)
