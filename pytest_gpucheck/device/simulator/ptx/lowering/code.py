"""A kernel's instructions and registers while they are being made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pytest_gpucheck.device.simulator.ptx.interface import GENERIC, WINDOW, Op, Source, Space, Width
from pytest_gpucheck.device.simulator.ptx.reading import Unsupported, Variable

Register = int
ZERO: Register = 0  # Of any width. As a guard, it stands for none.
_ONES = {Width.NARROW: 2**32 - 1, Width.WIDE: 2**64 - 1}
MOVES = {Width.NARROW: "mov.b32", Width.WIDE: "mov.b64", Width.PREDICATE: "mov.pred"}


class Statement(NamedTuple):
    text: str
    lines: tuple[tuple[int, int], ...]  # File and line, innermost first.


class Label:
    position = 0


@dataclass(slots=True)
class Instruction:
    op: Op
    name: str  # The operation of a computation or an atomic.
    outputs: list[Register]
    inputs: list[Register]  # An address is followed by its origin.
    statement: Statement
    guard: Register = ZERO
    flags: int = 0
    number: int = 0
    size: int = 0
    target: Label | None = None


def window_of(number: int) -> int:
    """The address of a shared, local or parameter variable, with room for overruns on both sides."""
    return (number + 1) * WINDOW + WINDOW // 4


def generic_base(space: Space) -> int:
    return GENERIC << 56 | space << 48


class Code:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.widths = [Width.NARROW]
        self.initials: dict[Register, tuple[Source, int, int]] = {}  # With its value and size.
        self.variables: dict[Variable, int] = {}  # The number of each that the code names.
        self.parameter_offsets: list[int] = []
        self.statement = Statement("", ())
        self.guard, self.guard_flags = ZERO, 0
        self._initials: dict[tuple[Source, int, int, Width], Register] = {}
        self._latest = ZERO  # The result of the last computation, while nothing else has used it.

    def register(self, width: Width = Width.NARROW) -> Register:
        self.widths.append(width)
        return len(self.widths) - 1

    def initial(self, source: Source, value: int, width: Width = Width.NARROW, size: int = 0) -> Register:
        key = (source, value, size, width)
        if key not in self._initials:
            register = self._initials[key] = self.register(width)
            self.initials[register] = (source, value, size)
        return self._initials[key]

    def constant(self, value: int, width: Width = Width.NARROW) -> Register:
        bits = _ONES[Width.NARROW] * bool(value) if width is Width.PREDICATE else value & _ONES[width]
        return self.initial(Source.CONSTANT, bits, width)

    def value_of(self, register: Register) -> int | None:
        source, value, _ = self.initials.get(register, (None, 0, 0))
        return value if source is Source.CONSTANT else None

    def number_of(self, variable: Variable) -> int:
        number = self.variables.setdefault(variable, len(self.variables))
        if variable.space not in (Space.GLOBAL, Space.CONST) and (
            window_of(number) >= 2**32 or variable.size > WINDOW // 2
        ):
            raise Unsupported
        return number

    def emit(
        self,
        op: Op,
        outputs: list[Register],
        inputs: list[Register],
        name: str = "",
        flags: int = 0,
        number: int = 0,
        size: int = 0,
        target: Label | None = None,
    ) -> None:
        """Under the statement's guard."""
        flags |= self.guard_flags
        self._latest = ZERO
        self.instructions.append(
            Instruction(op, name, outputs, inputs, self.statement, self.guard, flags, number, size, target)
        )

    def compute(
        self, name: str, width: Width, *inputs: Register, number: int = 0, flags: int = 0
    ) -> Register:
        """Into a new register, so it needs no guard."""
        result = self._latest = self.register(width)
        self.instructions.append(
            Instruction(Op.COMPUTE, name, [result], list(inputs), self.statement, ZERO, flags, number)
        )
        return result

    def assign(self, target: Register, value: Register) -> None:
        """Nothing may use `value` afterwards if `compute` has just made it."""
        if self.widths[target] is not self.widths[value]:
            raise Unsupported
        if value and value == self._latest:
            last, self._latest = self.instructions[-1], ZERO
            last.outputs[0], last.guard, last.flags = target, self.guard, last.flags | self.guard_flags
        else:
            self.emit(Op.COMPUTE, [target], [value], MOVES[self.widths[target]])

    def place(self, label: Label) -> None:
        label.position, self._latest = len(self.instructions), ZERO
