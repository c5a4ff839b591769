"""Works out which pointer each address comes from, since an overrun often lands in the next tensor.

Most addresses can come from only one parameter. For the others, instructions are added that follow the origin
in a register of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_gpucheck.device.simulator.ptx.interface import GENERIC, Flag, Op, Source, Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Code, Instruction, Register

# What a value may come from: one of these, or the register that holds the origin of a parameter or variable.
_NO_POINTER, _WINDOW, _LOAD, _DIFFERENCE = -1, -2, -3, -4
Sources = frozenset[int]

# For each operation that passes a pointer on: the operands that may be one, and what makes its origin.
_CARRIERS = {
    **dict.fromkeys(("add.b64", "and.b64", "or.b64", "xor.b64"), ((0, 1), "origin.add")),
    **dict.fromkeys(("mad.b64", "madwide.u32", "madwide.s32"), ((2,), "mov.b32")),
    "sub.b64": ((0, 1), "origin.sub"),
    "mov.b64": ((0,), "mov.b32"),
    "selp.b64": ((0, 1), "selp.b32"),
}
_ADDRESSES = {Op.LOAD: 0, Op.STORE: 0, Op.ATOMIC: 0, Op.LOAD_MATRICES: 0, Op.COPY: 2}  # Among the inputs.
_ORIGINS = {Source.PARAMETER: Source.PARAMETER_ORIGIN, Source.VARIABLE: Source.VARIABLE_ORIGIN}


def follow_pointers(code: Code) -> list[int] | None:
    """Returns the offsets of the parameters that may be written through, or None if any pointer may be."""
    accesses = [
        (instruction, _ADDRESSES[instruction.op])
        for instruction in code.instructions
        if instruction.op is Op.COPY
        or (instruction.op in _ADDRESSES and not instruction.flags & Flag.IN_WINDOW)
    ]
    pointers = _Pointers(code, [instruction.inputs[at] for instruction, at in accesses])
    written: set[int] = set()
    for instruction, at in accesses:
        instruction.inputs[at + 1] = pointers.origin_of(instruction.inputs[at])
        if instruction.op in (Op.STORE, Op.ATOMIC):
            written |= pointers.sources[instruction.inputs[at]] - {_WINDOW}
    pointers.add_instructions()
    if any(source < 0 or code.initials[source][0] is not Source.PARAMETER_ORIGIN for source in written):
        return None
    return sorted(code.initials[source][1] for source in written)


class _Pointers:
    def __init__(self, code: Code, addresses: list[Register]) -> None:
        self._code = code
        self._writers: dict[Register, list[int]] = defaultdict(list)
        for index, instruction in enumerate(code.instructions):
            for register in instruction.outputs:
                self._writers[register].append(index)
        self._origins: dict[Register, Register] = {}
        self._unfollowed: list[Register] = []
        self.sources: dict[Register, Sources] = {}
        users: dict[Register, list[Register]] = defaultdict(list)
        pending = list(addresses)
        while pending:
            if (register := pending.pop()) not in self.sources:
                self.sources[register] = frozenset()
                for carried in self._carried_into(register):
                    users[carried].append(register)
                    pending.append(carried)
        pending = sorted(self.sources, reverse=True)
        while pending:
            register = pending.pop()
            if (sources := self._sources_of(register)) != self.sources[register]:
                self.sources[register] = sources
                pending += users[register]

    def _carried_by(self, instruction: Instruction) -> list[Register]:
        if instruction.op is not Op.COMPUTE or instruction.name not in _CARRIERS:
            return []
        if instruction.name == "and.b64":  # Its low bits alone are no pointer.
            masks = [self._code.value_of(each) for each in instruction.inputs]
            if any(mask is not None and mask < 2**32 for mask in masks):
                return []
        return [instruction.inputs[at] for at in _CARRIERS[instruction.name][0]]

    def _carried_into(self, register: Register) -> Iterator[Register]:
        for index in self._writers[register]:
            yield from self._carried_by(self._code.instructions[index])

    def _sources_of(self, register: Register) -> Sources:
        code = self._code
        if code.widths[register] is not Width.WIDE:
            return frozenset([_NO_POINTER])
        if register in code.initials:
            source, value, _ = code.initials[register]
            if source in _ORIGINS:
                return frozenset([code.initial(_ORIGINS[source], value)])
            return frozenset([_WINDOW if value >> 56 == GENERIC else _NO_POINTER])
        found: set[int] = set()
        for instruction in (code.instructions[index] for index in self._writers[register]):
            parts = [self.sources[each] for each in self._carried_by(instruction)]
            if not parts:
                found.add(_LOAD if instruction.op is Op.LOAD else _NO_POINTER)
                continue
            together = parts[0].union(*parts[1:])
            if instruction.name != "selp.b64" and not all(_NO_POINTER in part for part in parts):
                together -= {_NO_POINTER}
            if instruction.name == "sub.b64" and parts[1] - {_NO_POINTER}:
                together |= {_DIFFERENCE}
            found |= together
        return frozenset(found)

    def origin_of(self, register: Register) -> Register:
        sources = self.sources[register]
        if sources <= {_NO_POINTER, _WINDOW}:
            return ZERO
        if len(sources) == 1 and min(sources) > 0:
            return min(sources)
        if register not in self._origins:
            self._origins[register] = self._code.register()
            self._unfollowed.append(register)
        return self._origins[register]

    def _follower(self, register: Register, writer: Instruction) -> Instruction:
        op, name, inputs = Op.COMPUTE, "mov.b32", [ZERO]
        if carried := self._carried_by(writer):
            name, inputs = _CARRIERS[writer.name][1], [self.origin_of(each) for each in carried]
            inputs += writer.inputs[2:] if writer.name == "selp.b64" else []
        elif writer.op is Op.LOAD:
            op, name, inputs = Op.LOCATE, "", [register]
        outputs, flags = [self._origins[register]], writer.flags & Flag.NEGATED
        return Instruction(op, name, outputs, inputs, writer.statement, writer.guard, flags)

    def add_instructions(self) -> None:
        followers: dict[int, list[Instruction]] = defaultdict(list)
        old = self._code.instructions
        while self._unfollowed:
            register = self._unfollowed.pop()
            for index in self._writers[register]:
                followers[index].append(self._follower(register, old[index]))
        new: list[Instruction] = []
        positions = []
        for index, instruction in enumerate(old):
            positions.append(len(new))
            new += [instruction, *followers.get(index, ())]
        for label in {instruction.target for instruction in old if instruction.target}:
            label.position = positions[label.position]
        self._code.instructions = new
