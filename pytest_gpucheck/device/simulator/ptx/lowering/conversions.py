"""Conversions between types, and the packing of small values into a register."""

from __future__ import annotations

from pytest_gpucheck.device.simulator.ptx.interface import Rounding, Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import Register
from pytest_gpucheck.device.simulator.ptx.lowering.forms import Form, bits_of, width_of
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering, Rule
from pytest_gpucheck.device.simulator.ptx.reading import Unsupported

NARROW, WIDE = Width.NARROW, Width.WIDE
_TO_WHOLE = ("rni", "rzi", "rmi", "rpi")


def pack(to: Lowering, parts: list[Register], bits: int) -> Register:
    """The first part goes lowest."""
    while len(parts) > 1:
        width, pairs = WIDE if bits == 32 else NARROW, zip(parts[::2], parts[1::2], strict=True)
        parts, bits = [to.code.compute(f"pack.b{bits}", width, *pair) for pair in pairs], 2 * bits
    return parts[0]


def unpack(to: Lowering, whole: Register, index: int, bits: int) -> Register:
    """With zeros above it."""
    code, position = to.code, index * bits
    if code.widths[whole] is WIDE and bits < 64:
        whole, position = (
            code.compute("high.b64" if position >= 32 else "low.b64", NARROW, whole),
            position % 32,
        )
    if bits >= 32:
        return whole
    if bits == 16 and position:
        return code.compute("high.b32", NARROW, whole)
    if position:
        whole = code.compute("shr.u32", NARROW, whole, code.constant(position))
    return to.extended(whole, f"u{bits}")


def _range_of(kind: str) -> tuple[int, int]:
    bits = bits_of(kind)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if kind[0] == "s" else (0, 2**bits - 1)


def clamped(to: Lowering, value: Register, kind: str, target: str) -> Register:
    (lowest, highest), (floor, ceiling), width = _range_of(kind), _range_of(target), width_of(kind)
    if floor > lowest:
        value = to.code.compute(f"max.{kind}", width, value, to.code.constant(floor, width))
    if ceiling < highest:
        value = to.code.compute(f"min.{kind}", width, value, to.code.constant(ceiling, width))
    return value


def flushed(to: Lowering, form: Form, value: Register, kind: str) -> Register:
    """A subnormal number becomes zero, if the instruction says so."""
    if "ftz" not in form or (kind == "f32" and (to.code.value_of(value) or 0) & 0x7F800000):
        return value
    if kind == "bf16":
        return to.code.compute("high.b32", NARROW, flushed(to, form, widened(to, value, kind), "f32"))
    return to.code.compute(f"ftz.{kind}", width_of(kind), value)


def widened(to: Lowering, value: Register, kind: str) -> Register:
    """A small float as an f32."""
    return value if kind in ("f32", "f64") else to.code.compute(f"f32.{kind}", NARROW, value)


def narrowed(
    to: Lowering,
    value: Register,
    kind: str,
    rounding: Rounding = Rounding.NEAREST,
    stays_finite: bool = False,
) -> Register:
    if kind in ("f16", "bf16") and not rounding and not stays_finite:
        return to.code.compute(f"rn.{kind}.f32", NARROW, value)
    return to.code.compute(f"{kind}.f32", NARROW, value, number=rounding | stays_finite << 8)


def _machine_type(kind: str) -> str:
    return f"{kind[0]}{max(bits_of(kind), 32)}"


def _between_integers(to: Lowering, form: Form, value: Register, kind: str, target: str) -> Register:
    code = to.code
    if bits_of(target) > bits_of(kind) or "sat" in form:
        value = to.extended(value, kind)
    if "sat" in form:
        value = clamped(to, value, _machine_type(kind), target)
    if width_of(kind) is not width_of(target):
        name = "low.b64" if width_of(kind) is WIDE else f"extend.{_machine_type(kind)}"
        value = code.compute(name, width_of(target), value)
    return to.extended(value, target)


def _to_integer(to: Lowering, form: Form, value: Register, kind: str, target: str) -> Register:
    if (rounding := form.one_of(*_TO_WHOLE)) != "rzi":
        value = to.code.compute(f"{rounding}.{kind}", width_of(kind), value)
    whole = to.code.compute(f"{_machine_type(target)}.{kind}", width_of(target), value)
    return clamped(to, whole, _machine_type(target), target)


def _scalar(to: Lowering, form: Form, value: Register, kind: str, target: str) -> Register:
    code, rounded = to.code, {"number": form.rounding, "flags": form.rounding_flags}
    if kind[0] in "us":
        if target[0] in "us":
            return _between_integers(to, form, value, kind, target)
        exact = "f32" if target in ("f32", "f16") else "f64"  # A half overflows long before a float rounds.
        value = code.compute(
            f"{exact}.{_machine_type(kind)}", width_of(exact), to.extended(value, kind), **rounded
        )
        kind = exact
    elif kind == "f32":
        value = flushed(to, form, value, kind)
    elif kind != "f64":
        value, kind = widened(to, value, kind), "f32"
    if target[0] in "us":
        return _to_integer(to, form, value, kind, target)
    if whole := form.one_of(*_TO_WHOLE):
        value = code.compute(f"{whole}.{kind}", width_of(kind), value)
    if "sat" in form:
        value = code.compute(f"sat.{kind}", width_of(kind), value)
    if target == "f64":
        return value if kind == "f64" else code.compute("f64.f32", WIDE, value)
    if target == "f32":
        return (
            value
            if kind == "f32"
            else flushed(to, form, code.compute("f32.f64", NARROW, value, **rounded), target)
        )
    if kind == "f64":
        value = code.compute("oddf32.f64", NARROW, value)
    if "relu" in form:
        value = code.compute("relu.f32", NARROW, value)
    return narrowed(to, value, target, form.rounding, "satfinite" in form)


def _convert(to: Lowering, form: Form, operands: list[str]) -> None:
    target, kind = form.types
    values = [to.read(each, kind) for each in reversed(operands[1:])]
    if kind.endswith("x2"):
        kind = kind[:-2]
        values = [unpack(to, values[0], index, bits_of(kind)) for index in (0, 1)]
    if len(values) != 1 + target.endswith("x2") or any(
        each[0] == "b" and each[1] != "f" for each in form.types
    ):
        raise Unsupported
    target = target.removesuffix("x2")
    parts = [_scalar(to, form, value, kind, target) for value in values]
    to.write(operands[0], pack(to, parts, bits_of(target)), target[0] == "s")


def _convert_and_pack(to: Lowering, form: Form, operands: list[str]) -> None:
    code, bits = to.code, bits_of(form.type)
    result = to.read(operands[3], "b32") if operands[3:] else code.constant(0)
    for operand in operands[1:3]:
        value = clamped(to, to.read(operand, "s32"), "s32", form.type)
        shifted = code.compute("shl.b32", NARROW, result, code.constant(bits))
        result = code.compute("bfi.b32", NARROW, value, shifted, code.constant(bits << 8))
    to.write(operands[0], result)


RULES = (
    Rule("cvt", _convert, "r[nzmp]i?|rna|ftz|sat|satfinite|relu"),
    Rule("cvt", _convert_and_pack, "pack|sat"),
)
