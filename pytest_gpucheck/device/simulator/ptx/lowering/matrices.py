"""The tensor cores. A `wmma` fragment is kept as the tiles of `mma`, with the rows changing fastest."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_gpucheck.device.simulator.ptx.interface import (
    Exchange,
    Factor,
    Flag,
    Op,
    Source,
    Special,
    Width,
)
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Register
from pytest_gpucheck.device.simulator.ptx.lowering.conversions import narrowed, pack, unpack, widened
from pytest_gpucheck.device.simulator.ptx.lowering.forms import Form, bits_of, members, width_of
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering, Rule
from pytest_gpucheck.device.simulator.ptx.lowering.transfers import Address, address_in, load, store
from pytest_gpucheck.device.simulator.ptx.reading import Unsupported

NARROW, WIDE = Width.NARROW, Width.WIDE
_SHAPE = r"m(\d+)n(\d+)k(\d+)"
_WORDS = rf"sync|aligned|row|col|satfinite|rn|{_SHAPE}"
_SPACES = "global|shared(::cta)?"


def _shape_of(form: Form) -> tuple[int, int, int]:
    m, n, k = next(found for word in form.words if (found := re.fullmatch(_SHAPE, word))).groups()
    return int(m), int(n), int(k)


def _packed_in(kind: str) -> int:
    return max(32 // bits_of(kind), 1)


def _registers(to: Lowering, text: str, kind: str) -> list[Register]:
    return [to.read(each, kind if bits_of(kind) >= 32 else "b32") for each in members(text)]


def _sums(to: Lowering, text: str, kind: str) -> list[Register]:
    registers = _registers(to, text, kind)
    if kind != "f16":
        return registers
    return [widened(to, unpack(to, pair, half, 16), kind) for pair in registers for half in (0, 1)]


def _multiply(to: Lowering, form: Form, operands: list[str]) -> None:
    code, (m, n, k) = to.code, _shape_of(form)
    result, first, second, addend = (
        form.types if len(form.types) == 4 else (form.type, "f16", "f16", form.types[1])
    )
    if not (stretches := k // (4 * _packed_in(first))) or stretches * _packed_in(first) > 16:
        raise Unsupported
    a, b = _registers(to, operands[1], first), _registers(to, operands[2], second)
    addends, targets = _sums(to, operands[3], addend), members(operands[0])
    if len(addends) != m * n // 32:
        raise Unsupported
    is_direct = form.op == "mma" and result != "f16"
    width = width_of(result)
    sums = (
        [to.target(each, width) for each in targets] if is_direct else [code.register(width) for _ in addends]
    )
    rows, columns, tiles = m // 8, n // 8, min(m // 8, 2)
    for column in range(columns):
        for row in range(0, rows, tiles):
            own = slice(2 * (column * rows + row), 2 * (column * rows + row + tiles))
            inputs = [a[stretch * rows + row + tile] for stretch in range(stretches) for tile in range(tiles)]
            inputs += [b[column * stretches + stretch] for stretch in range(stretches)]
            factors = Factor[first.upper()] | Factor[second.upper()] << 8
            code.emit(
                Op.MULTIPLY,
                sums[own],
                inputs + addends[own],
                "",
                Flag.SATURATES * ("satfinite" in form),
                factors,
            )
    if result == "f16":
        halves = [narrowed(to, each, result) for each in sums]
        sums = [pack(to, halves[at : at + 2], 16) for at in range(0, len(halves), 2)]
    for target, value in () if is_direct else zip(targets, sums, strict=True):
        to.write(target, value)


def _elements(to: Lowering, form: Form, part: str, pointer: str, stride: list[str]) -> Iterator[Address]:
    """Where each element of this lane's fragment lies, in order."""
    code, (m, n, k), size = to.code, _shape_of(form), bits_of(form.type) // 8
    run = 2 if part in "cd" else _packed_in(form.type)  # A lane has that many in a row of a tile.
    # A lane's tiles have 8 lines each: rows, or for the second factor columns.
    lines, length = {"a": (m, k), "b": (n, k)}.get(part, (m, n))
    lines_are_apart = ("col" if part == "b" else "row") in form
    apart = to.read(stride[0], "u32") if stride else code.constant(length if lines_are_apart else lines)
    base, lane = address_in(to, form, pointer), code.initial(Source.SPECIAL, Special.LANEID)
    own_line = code.compute("shr.u32", NARROW, lane, code.constant(2))
    own_start = code.compute(
        "mul.b32", NARROW, code.compute("and.b32", NARROW, lane, code.constant(3)), code.constant(run)
    )
    tiles = [(line, start) for start in range(0, length, 4 * run) for line in range(0, lines, 8)]
    for line, start in sorted(tiles) if part == "b" else tiles:
        for element in range(run):
            indices = [
                code.compute("add.b32", NARROW, own, code.constant(more))
                for own, more in ((own_line, line), (own_start, start + element))
            ]
            major, minor = indices if lines_are_apart else indices[::-1]
            index = code.compute("mad.b32", NARROW, major, apart, minor)
            name = "madwide.u32" if code.widths[base.base] is WIDE else "mad.b32"
            yield base._replace(
                base=code.compute(name, code.widths[base.base], index, code.constant(size), base.base)
            )


def _sync_warp(to: Lowering) -> None:
    to.code.emit(Op.SYNC_WARP, [], [to.code.constant(-1)])


def _load_fragment(to: Lowering, form: Form, operands: list[str]) -> None:
    bits, values = bits_of(form.type), []
    _sync_warp(to)
    for address in _elements(to, form, form.one_of("a", "b", "c"), operands[1], operands[2:]):
        values.append(to.code.register(width_of(form.type)))
        load(to, address, bits // 8, values[-1])
    packed = _packed_in(form.type)
    registers = [pack(to, values[at : at + packed], bits) for at in range(0, len(values), packed)]
    _sync_warp(to)
    for index, target in enumerate(members(operands[0])):  # A fragment of halves holds each several times.
        to.write(target, registers[index % len(registers)])


def _store_fragment(to: Lowering, form: Form, operands: list[str]) -> None:
    bits, registers = bits_of(form.type), _registers(to, operands[1], form.type)
    values = [unpack(to, each, index, bits) for each in registers for index in range(_packed_in(form.type))]
    _sync_warp(to)
    for address, value in zip(_elements(to, form, "d", operands[0], operands[2:]), values, strict=True):
        store(to, address, bits // 8, value)
    _sync_warp(to)


def _fragments(to: Lowering, form: Form, operands: list[str]) -> None:
    if "mma" not in form and bits_of(form.type) < 8:
        raise Unsupported
    {"load": _load_fragment, "store": _store_fragment, "mma": _multiply}[form.words[0]](to, form, operands)


def _load_matrices(to: Lowering, form: Form, operands: list[str]) -> None:
    base, offset, flags = address_in(to, form, operands[1])
    targets = [to.target(each, NARROW) for each in members(operands[0])]
    if len(targets) > 4:
        raise Unsupported
    to.code.emit(
        Op.LOAD_MATRICES, targets, [base, ZERO], "", flags | Flag.TRANSPOSED * ("trans" in form), offset
    )


def _transpose(to: Lowering, form: Form, operands: list[str]) -> None:
    """Lane l gets column l / 4 of the rows 2 * (l % 4) and the next."""
    code, value = to.code, to.read(operands[1], "b32")
    lane = code.initial(Source.SPECIAL, Special.LANEID)

    def bits(position: int, count: int) -> Register:
        return code.compute("bfe.u32", NARROW, lane, code.constant(position), code.constant(count))

    first = code.compute("mad.b32", NARROW, bits(0, 2), code.constant(8), bits(3, 2))
    pairs = [code.register(), code.register()]
    for pair, source in zip(
        pairs, (first, code.compute("add.b32", NARROW, first, code.constant(4))), strict=True
    ):
        inputs = [value, source, code.constant(31), code.constant(-1)]
        code.emit(Op.SHUFFLE, [pair, code.register(Width.PREDICATE)], inputs, number=Exchange.IDX)
    selector = code.compute("mad.b32", NARROW, bits(2, 1), code.constant(0x2222), code.constant(0x5410))
    to.write(operands[0], code.compute("prmt", NARROW, *pairs, selector))


RULES = (
    Rule("mma", _multiply, _WORDS),
    Rule("wmma", _fragments, f"load|store|mma|[abcd]|{_SPACES}|{_WORDS}"),
    Rule("ldmatrix", _load_matrices, f"sync|aligned|m8n8|x[124]|trans|{_SPACES}", "b16"),
    Rule("movmatrix", _transpose, "sync|aligned|m8n8|trans", "b16"),
)
