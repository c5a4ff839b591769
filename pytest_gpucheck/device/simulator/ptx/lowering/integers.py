"""Instructions on integers, bits and predicates."""

from __future__ import annotations

from pytest_gpucheck.device.simulator.ptx.interface import Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Register
from pytest_gpucheck.device.simulator.ptx.lowering.conversions import clamped, pack, unpack
from pytest_gpucheck.device.simulator.ptx.lowering.forms import (
    INTEGER,
    Form,
    bits_of,
    members,
    width_of,
)
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering, Rule
from pytest_gpucheck.device.simulator.ptx.reading import Unsupported, number

NARROW, WIDE, PREDICATE = Width.NARROW, Width.WIDE, Width.PREDICATE


def as_bits(kind: str) -> str:
    """The type of the machine's operations that ignore the sign."""
    return "pred" if kind == "pred" else "b64" if bits_of(kind) == 64 else "b32"


def as_number(kind: str) -> str:
    return ("s" if kind[0] == "s" else "u") + as_bits(kind)[1:]


def _move(to: Lowering, form: Form, operands: list[str]) -> None:
    target, source = operands
    if source[0] == "{":
        size = bits_of(form.type) // len(parts := members(source))
        to.write(target, pack(to, [to.read(part, f"b{size}") for part in parts], size))
    elif target[0] == "{":
        size = bits_of(form.type) // len(parts := members(target))
        whole = to.read(source, form.type)
        if any(to.register(part) == whole for part in parts):
            raise Unsupported
        for index, part in enumerate(parts):
            if part != "_":
                to.write(part, unpack(to, whole, index, size))
    else:
        to.write(target, to.read(source, form.type))


def _of_bits(to: Lowering, form: Form, operands: list[str]) -> None:
    """Their low bits depend on no higher ones."""
    kind, width, op = form.type, width_of(form.type), form.op
    inputs = [to.read(each, kind) for each in operands[1:]]
    if op == "neg":
        op, inputs = "sub", [to.code.constant(0, width), *inputs]
    elif op == "not":
        op, inputs = "xor", [*inputs, to.code.constant(-1, width)]
    to.write(operands[0], to.code.compute(f"{op}.{as_bits(kind)}", width, *inputs))


def _of_numbers(to: Lowering, form: Form, operands: list[str]) -> None:
    kind, width, op = form.type, width_of(form.type), form.op
    inputs = [to.integer(each, kind) for each in operands[1:]]
    if op == "abs":
        op, inputs = "max", [*inputs, to.code.compute(f"sub.{as_bits(kind)}", width, ZERO, *inputs)]
    to.write(operands[0], to.code.compute(f"{op}.{as_number(kind)}", width, *inputs))


def _saturating(to: Lowering, form: Form, operands: list[str]) -> None:
    a, b = (to.code.compute("extend.s32", WIDE, to.read(each, "s32")) for each in operands[1:])
    exact = clamped(to, to.code.compute(f"{form.op}.b64", WIDE, a, b), "s64", "s32")
    to.write(operands[0], to.code.compute("low.b64", NARROW, exact))


def _product(to: Lowering, form: Form, operands: list[str], addend: Register = ZERO) -> Register:
    code, kind, width = to.code, form.type, width_of(form.type)
    a, b = (to.read(each, kind) if "lo" in form else to.integer(each, kind) for each in operands[1:3])
    if "hi" not in form:
        if "wide" in form and bits_of(kind) == 32:
            return code.compute(f"madwide.{kind}", WIDE, a, b, addend)
        if addend:
            return code.compute(f"mad.{as_bits(kind)}", width, a, b, addend)
        return code.compute(f"mul.{as_bits(kind)}", width, a, b)
    if bits_of(kind) == 16:
        high = code.compute("high.b32", width, code.compute("mul.b32", width, a, b))
    else:
        high = code.compute(f"mulhi.{kind}", width, a, b)
    return code.compute(f"add.{as_bits(kind)}", width, high, addend) if addend else high


def _multiply(to: Lowering, form: Form, operands: list[str]) -> None:
    kind = f"b{bits_of(form.type) * (1 + ('wide' in form))}"
    to.write(operands[0], _product(to, form, operands, to.read(operands[3], kind) if operands[3:] else ZERO))


def _multiply_24(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind = to.code, form.type
    a, b = (
        code.compute(f"bfe.{kind}", NARROW, to.read(each, kind), ZERO, code.constant(24))
        for each in operands[1:3]
    )
    product = code.compute(f"madwide.{kind}", WIDE, a, b, ZERO)
    part = code.compute(
        "low.b64", NARROW, code.compute("shr.u64", WIDE, product, code.constant(16 * ("hi" in form)))
    )
    to.write(
        operands[0],
        code.compute("add.b32", NARROW, part, to.read(operands[3], kind) if operands[3:] else ZERO),
    )


def _with_carry(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind, width = to.code, form.type, width_of(form.type)
    a = _product(to, form, operands) if form.op.startswith("mad") else to.read(operands[1], kind)
    b, subtracts = to.read(operands[-1], kind), form.op.startswith("sub")
    carry = ZERO
    if form.op.endswith("c"):
        carry = code.compute(f"selp.{as_bits(kind)}", width, code.constant(1, width), ZERO, to.carry)
    name = f"{'sub' if subtracts else 'add'}.{as_bits(kind)}"
    total = code.compute(name, width, partial := code.compute(name, width, a, b), carry)
    if "cc" in form:
        pairs = ((a, b), (partial, carry)) if subtracts else ((partial, a), (total, partial))
        wrapped = [code.compute(f"lt.u{bits_of(kind)}", PREDICATE, *pair) for pair in pairs]
        code.assign(to.carry, code.compute("or.pred", PREDICATE, *wrapped))
    to.write(operands[0], total)


def _shift(to: Lowering, form: Form, operands: list[str]) -> None:
    kind, by = form.type, to.read(operands[2], "u32")
    if form.op == "shl":
        name, value = f"shl.{as_bits(kind)}", to.read(operands[1], kind)
    else:
        name, value = f"shr.{as_number(kind)}", to.integer(operands[1], kind)
    to.write(operands[0], to.code.compute(name, width_of(kind), value, by))


def _funnel_shift(to: Lowering, form: Form, operands: list[str]) -> None:
    low, high, by = (to.read(each, "b32") for each in operands[1:])
    if "wrap" in form:
        by = to.code.compute("and.b32", NARROW, by, to.code.constant(31))
    to.write(operands[0], to.code.compute(f"shf.{form.one_of('l', 'r')}", NARROW, low, high, by))


def _select(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind = to.code, form.type
    if form.op == "selp":
        chosen = to.read(operands[3], "pred")
    else:
        chosen = code.compute(f"le.{form.types[1]}", PREDICATE, ZERO, to.read(operands[3], form.types[1]))
    a, b = (to.read(each, kind) for each in operands[1:3])
    to.write(operands[0], code.compute(f"selp.{as_bits(kind)}", width_of(kind), a, b, chosen))


def _logical_not(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind, width = to.code, as_bits(form.type), width_of(form.type)
    is_zero = code.compute(f"eq.{kind}", PREDICATE, to.integer(operands[1], form.type), ZERO)
    to.write(operands[0], code.compute(f"selp.{kind}", width, code.constant(1, width), ZERO, is_zero))


def _count(to: Lowering, form: Form, operands: list[str]) -> None:
    to.write(operands[0], to.code.compute(f"{form.op}.{form.type}", NARROW, to.read(operands[1], form.type)))


def _find_bit(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind, width, top = to.code, form.type, width_of(form.type), to.code.constant(bits_of(form.type) - 1)
    value = to.read(operands[1], kind)
    if kind[0] == "s":
        value = code.compute(
            f"xor.{as_bits(kind)}", width, value, code.compute(f"shr.{kind}", width, value, top)
        )
    zeros = code.compute(f"clz.{as_bits(kind)}", NARROW, value)
    if "shiftamt" in form:
        result = code.compute(
            "selp.b32", NARROW, zeros, code.constant(-1), code.compute("le.u32", PREDICATE, zeros, top)
        )
    else:
        result = code.compute("sub.b32", NARROW, top, zeros)
    to.write(operands[0], result)


def _field(to: Lowering, form: Form, operands: list[str]) -> None:
    kind = form.type
    values = [to.read(each, kind) for each in operands[1:-2]]
    place = [to.read(each, "u32") for each in operands[-2:]]
    if form.op == "bfi":
        place = [pack(to, place, 8)]
    to.write(operands[0], to.code.compute(f"{form.op}.{kind}", width_of(kind), *values, *place))


def _bit_range(to: Lowering, form: Form, operands: list[str]) -> None:
    code = to.code

    def count(text: str) -> Register:
        name, limit = ("and.b32", 31) if "wrap" in form else ("min.u32", 32)
        return code.compute(name, NARROW, to.read(text, "u32"), code.constant(limit))

    if form.op == "szext":
        result = code.compute(
            f"bfe.{form.type}", NARROW, to.read(operands[1], "b32"), ZERO, count(operands[2])
        )
    else:
        place = pack(to, [count(operands[1]), count(operands[2])], 8)
        result = code.compute("bfi.b32", NARROW, code.constant(-1), ZERO, place)
    to.write(operands[0], result)


def _of_three(to: Lowering, form: Form, operands: list[str]) -> None:
    inputs = [to.read(each, "b32") for each in operands[1:4]]
    table = number(operands[4]) & 0xFF if form.op == "lop3" else 0
    to.write(operands[0], to.code.compute(form.op, NARROW, *inputs, number=table))


def _difference(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind, width = to.code, form.type, width_of(form.type)
    a, b, c = (to.integer(each, kind) for each in operands[1:])
    ends = [code.compute(f"{op}.{as_number(kind)}", width, a, b) for op in ("max", "min")]
    distance = code.compute(f"sub.{as_bits(kind)}", width, *ends)
    to.write(operands[0], code.compute(f"add.{as_bits(kind)}", width, distance, c))


def _dot(to: Lowering, form: Form, operands: list[str]) -> None:
    a, b, total = (to.read(each, "b32") for each in operands[1:])
    count = int(form.op[2])
    for index in range(count):
        x = to.extended(unpack(to, a, index, 32 // count), f"{form.types[0][0]}{32 // count}")
        y = to.extended(unpack(to, b, index + 2 * ("hi" in form), 8), f"{form.types[1][0]}8")
        total = to.code.compute("mad.b32", NARROW, x, y, total)
    to.write(operands[0], total)


RULES = (
    Rule("mov", _move),
    Rule("add sub neg and or xor not brev", _of_bits, types=f"{INTEGER}|pred"),
    Rule("min max div rem abs", _of_numbers, types=INTEGER),
    Rule("add sub", _saturating, "sat", "s32"),
    Rule("mul mad", _multiply, "lo|hi|wide", INTEGER),
    Rule("mul24 mad24", _multiply_24, "lo|hi", INTEGER),
    Rule("add sub mad addc subc madc", _with_carry, "cc|lo|hi", "[us](32|64)"),
    Rule("shl shr", _shift, types=INTEGER),
    Rule("shf", _funnel_shift, "l|r|wrap|clamp"),
    Rule("selp slct", _select),
    Rule("cnot", _logical_not),
    Rule("popc clz", _count),
    Rule("bfind", _find_bit, "shiftamt"),
    Rule("bfe bfi", _field),
    Rule("szext bmsk", _bit_range, "wrap|clamp"),
    Rule("prmt lop3 fns", _of_three),
    Rule("sad", _difference),
    Rule("dp4a dp2a", _dot, "lo|hi"),
)
