"""Gives each register a place in a warp's frame, and writes the code as the machine's numbers.

PTX has a register for every value. Those that are never alive together share a place, so that a frame fits
the CPU's cache.
"""

from __future__ import annotations

import bisect
from array import array
from collections import defaultdict
from typing import NamedTuple

from pytest_gpucheck.device.simulator.ptx.interface import ROW_BYTES, Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Code, Register


class Encoded(NamedTuple):
    code: array[int]
    operands: array[int]
    names: list[str]
    initials: array[int]
    frame_bytes: int


def encode(code: Code) -> Encoded:
    places, frame_bytes = _places(code)
    rows, operands, names = array("q"), array("I"), {"": 0}
    for each in code.instructions:
        number = each.target.position if each.target else each.number
        name, count = names.setdefault(each.name, len(names)), len(each.outputs) + len(each.inputs)
        rows.extend((each.op, name, places[each.guard], each.flags, number, each.size))
        rows.extend((len(operands), len(each.outputs), count))
        operands.extend([places[register] for register in (*each.outputs, *each.inputs)])
    initials = array("Q")
    for register, initial in sorted(code.initials.items(), key=lambda item: item[1]):
        if register in places:
            initials.extend((places[register], *initial))
    return Encoded(rows, operands, list(names), initials, frame_bytes)


def _lives(code: Code) -> dict[Register, tuple[int, int]]:
    """The first and last instruction at which each register's value may matter to some thread."""
    targets = {each.target.position for each in code.instructions if each.target}
    first: dict[Register, int] = {}
    last: dict[Register, int] = {}
    crossing: set[Register] = set()  # Not written and used within one run of instructions with no label.
    loops: list[list[int]] = []  # Apart, and in order.
    start = 0
    for index, each in enumerate(code.instructions):
        if index in targets:
            start = index
        for register in (*each.inputs, each.guard, *(each.outputs if each.guard else ())):
            if first.setdefault(register, index) < start or first[register] == index:
                crossing.add(register)
            last[register] = index
        for register in each.outputs:
            if first.setdefault(register, index) < start:
                crossing.add(register)
            last[register] = index
        if each.target and (top := each.target.position) <= index:
            while loops and loops[-1][1] >= top:
                top = min(top, loops.pop()[0])
            loops.append([top, index])
    tops = [top for top, _ in loops]

    def around(index: int) -> list[int]:
        nearest = bisect.bisect_right(tops, index) - 1
        return loops[nearest] if nearest >= 0 and index <= loops[nearest][1] else [index, index]

    return {
        register: (around(born)[0], around(last[register])[1])
        if register in crossing
        else (born, last[register])
        for register, born in first.items()
    }


def _places(code: Code) -> tuple[dict[Register, int], int]:
    """Each register's offset with its width in the low bits, and the frame's size."""
    places, size = {ZERO: 0}, 2 * ROW_BYTES
    free: dict[Width, list[int]] = defaultdict(list)
    changes = []
    for register, (born, dies) in _lives(code).items():
        if register in code.initials:
            changes.append((-1, False, register))
        elif register != ZERO:
            changes += [(born, False, register), (dies, True, register)]
    for _, is_over, register in sorted(changes):
        width = code.widths[register]
        if is_over:
            free[width].append(places[register])
        elif free[width]:
            places[register] = free[width].pop()
        else:
            places[register], size = size | width, size + ROW_BYTES * (2 if width is Width.WIDE else 1)
    return places, size
