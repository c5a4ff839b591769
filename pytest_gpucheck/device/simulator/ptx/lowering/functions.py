"""Walks a function's statements, and knows what their names mean."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_gpucheck.device.simulator.ptx.interface import Flag, Op, Source, Space, Special, Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import (
    ZERO,
    Code,
    Label,
    Register,
    Statement,
    window_of,
)
from pytest_gpucheck.device.simulator.ptx.lowering.forms import Form, bits_of, width_of
from pytest_gpucheck.device.simulator.ptx.reading import (
    Function,
    Text,
    Unsupported,
    Variable,
    number,
    variables_in,
)

_INSTRUCTION = re.compile(r"(?:@(!?)\s*(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_PLACE = re.compile(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)")
_DECLARATION = re.compile(r"\.reg\s*\.(\w+)\s+([^.]*)")
_SPECIALS = {"%" + re.sub(r"_([xyz])$", r".\1", special.name.lower()): special for special in Special}
_CONSTANTS = {"WARP_SZ": 32, "%smid": 0, "%nsmid": 1, "%nwarpid": 32, "%gridid": 0}
_CLOCKS = ("%clock", "%clock64", "%globaltimer")
RESERVED = Variable(Space.SHARED, "", 288)  # Where cooperative groups let the warps of a large tile meet.
_DEEPEST_RECURSION, _MOST_INSTRUCTIONS = 32, 50_000  # Beyond either, a recursive call is unsupported.

Lines = tuple[tuple[int, int], ...]


class Symbol(NamedTuple):
    variable: Variable
    offset: int = 0


class Declared(NamedTuple):
    """A register that nothing has used yet."""

    width: Width


Meaning = Register | Declared | Symbol | Label | list[str]  # The last is a list of branch targets.


class Frame:
    """One inlined call."""

    def __init__(self, function: Function, names: dict[str, Meaning], caller: Frame | None) -> None:
        self.function, self.names, self.caller = function, names, caller
        self.depth: int = caller.depth + 1 if caller else 0
        self.outer_lines: Lines = caller.lines if caller else ()
        self.lines: Lines = self.outer_lines
        self.index = 0  # Of the statement.
        self.end = Label()
        self.hidden: list[dict[str, Meaning | None]] = []  # What each open brace has shadowed.

    def declare(self, name: str, meaning: Meaning) -> None:
        self.hidden[-1].setdefault(name, self.names.get(name))
        self.names[name] = meaning

    def open_scope(self, start: int) -> None:
        """Inline assembly repeats its labels and registers, each time in braces of its own."""
        self.hidden.append({})
        depth, statements = 0, self.function.statements
        for index in range(start, len(statements)):
            text = statements[index]
            if (depth := depth + (text == "{") - (text == "}")) < 0:
                break
            if not depth and text[-1] == ":":
                self.declare(text[:-1].strip(), Label())

    def close_scope(self) -> None:
        for name, meaning in self.hidden.pop().items():
            if meaning is None:
                del self.names[name]
            else:
                self.names[name] = meaning


class Rule(NamedTuple):
    """A form with any other modifier or first type is unknown, so that none is silently ignored."""

    ops: str  # With spaces between them.
    lower: Callable[[Lowering, Form, list[str]], None]
    words: str = ""  # A regular expression for one modifier.
    types: str = ".*"

    def covers(self, form: Form) -> bool:
        return (
            form.op in self.ops.split()
            and all(re.fullmatch(self.words, word) for word in form.words)
            and bool(re.fullmatch(self.types, "".join(form.types[:1])))
        )


class Lowering:
    frame: Frame

    def __init__(self, text: Text, rules: Sequence[Rule]) -> None:
        self.text, self.code = text, Code()
        self.carry = self.code.register(Width.PREDICATE)
        self._rules = rules
        self._forms: dict[str, tuple[Form, Rule | None]] = {}
        self._places: dict[tuple[str, ...], Lines] = {}
        self._variables: dict[tuple[object, ...], Variable] = {}
        self._sites: dict[tuple[Function, int], int] = {}

    def kernel(self, function: Function) -> Code:
        size = 0
        for parameter in function.formals:
            self.code.parameter_offsets.append(offset := -(-size // parameter.align) * parameter.align)
            size = offset + parameter.size
        block = Variable(Space.PARAM, "the parameters", size)
        offsets = zip(function.formals, self.code.parameter_offsets, strict=True)
        self._walk(Frame(function, {parameter.name: Symbol(block, at) for parameter, at in offsets}, None))
        self.code.emit(Op.EXIT, [], [])
        return self.code

    def inline(self, function: Function, actuals: Sequence[str]) -> None:
        caller, recursions = self.frame, self.copies_of(function)
        if recursions > _DEEPEST_RECURSION or (
            recursions and len(self.code.instructions) > _MOST_INSTRUCTIONS
        ):
            raise Unsupported
        names = {
            formal.name: caller.names[name] for formal, name in zip(function.formals, actuals, strict=True)
        }
        statement = self.code.statement
        self._walk(Frame(function, names, caller))
        self.frame, self.code.statement = caller, statement

    def copies_of(self, function: Function) -> int:
        """How many calls of it are open."""
        count, frame = 0, self.frame
        while frame.caller:
            count, frame = count + (frame.function is function), frame.caller
        return count

    def site(self) -> int:
        """A number that all inlined copies of this statement share."""
        return self._sites.setdefault((self.frame.function, self.frame.index), len(self._sites))

    def variable(self, space: Space, name: str, size: int, depth: int = 0) -> Variable:
        """Calls at one depth take turns, so they can share their variables."""
        return self._variables.setdefault((space, name, size, depth), Variable(space, name, size))

    def _shared(self, found: Variable) -> Variable:
        """All arrays of no size are the block's dynamic shared memory, which takes the first one's name."""
        return self._variables.setdefault((found.name, found.size) if found.size else (), found)

    # Operands

    def symbol(self, name: str) -> Symbol | None:
        meaning = self.frame.names.get(name)
        if meaning is not None or (variable := self.text.variables.get(name)) is None:
            return meaning if isinstance(meaning, Symbol) else None
        return Symbol(variable if variable.size else self._shared(variable))

    def address_of(self, symbol: Symbol, width: Width = Width.WIDE) -> Register:
        """In its own space."""
        code, (variable, offset) = self.code, symbol
        if variable.space not in (Space.GLOBAL, Space.CONST):
            return code.constant(window_of(code.number_of(variable)) + offset, width)
        start = code.initial(Source.VARIABLE, code.number_of(variable), Width.WIDE)
        if width is not Width.WIDE:
            raise Unsupported
        return code.compute("add.b64", width, start, code.constant(offset, width)) if offset else start

    def register(self, name: str) -> Register | None:
        meaning = self.frame.names.get(name)
        if isinstance(meaning, Declared):
            meaning = self.frame.names[name] = self.code.register(meaning.width)
        return meaning if isinstance(meaning, int) else None

    def read(self, text: str, kind: str) -> Register:
        """An operand of that type. Above a narrow type's bits, its register may hold anything."""
        code, width = self.code, width_of(kind)
        if (register := self.register(text)) is None:
            register = self._not_a_register(text, kind, width)
        if code.widths[register] is width:
            return register
        if code.widths[register] is Width.WIDE and width is Width.NARROW:
            return code.compute("low.b64", width, register)
        raise Unsupported

    def _not_a_register(self, text: str, kind: str, width: Width) -> Register:
        code = self.code
        if text[0] in "-0123456789":
            return code.constant(number(text, kind), width)
        if text[0] == "!":
            return code.compute("xor.pred", width, self.read(text[1:].strip(), kind), code.constant(1, width))
        if text in _SPECIALS:
            return code.initial(Source.SPECIAL, _SPECIALS[text])
        if text in _CONSTANTS:
            return code.constant(_CONSTANTS[text], width)
        if text in _CLOCKS:
            code.emit(Op.CLOCK, [time := code.register(Width.WIDE)], [])
            return time
        if text in ("%envreg1", "%envreg2"):  # Where cooperative groups count the blocks that have arrived.
            workspace = self.address_of(Symbol(self.variable(Space.GLOBAL, "the grid's barrier", 8)))
            return code.compute("high.b64" if text[-1] == "1" else "low.b64", Width.NARROW, workspace)
        if text == "%reserved_smem_offset_1":
            return self.address_of(Symbol(RESERVED), width)
        if text in self.text.functions:
            return code.constant(self.text.functions[text].address, width)
        name, _, offset = text.partition("+")
        if symbol := self.symbol(name.strip()):
            return self.address_of(Symbol(symbol.variable, symbol.offset + int(offset or "0", 0)), width)
        raise Unsupported

    def extended(self, register: Register, kind: str) -> Register:
        """With the bits above an 8-bit or 16-bit integer filled as its type says."""
        if (bits := bits_of(kind)) >= 32:
            return register
        if (value := self.code.value_of(register)) is not None:
            value &= 2**bits - 1
            return self.code.constant(value - 2**bits if kind[0] == "s" and value >> bits - 1 else value)
        return self.code.compute(f"extend.{'s' if kind[0] == 's' else 'u'}{bits}", Width.NARROW, register)

    def integer(self, text: str, kind: str) -> Register:
        return self.extended(self.read(text, kind), kind)

    def target(self, text: str, width: Width) -> Register:
        """The register that an instruction writes as it is."""
        register = self.code.register(width) if text in ("_", "") else self.register(text)
        if register is None or self.code.widths[register] is not width:
            raise Unsupported
        return register

    def write(self, text: str, value: Register, is_signed: bool = False) -> None:
        """A load or a conversion may have a target that is wider than its type."""
        if text in ("_", ""):
            return
        if (register := self.register(text)) is None:
            raise Unsupported
        if self.code.widths[register] is Width.WIDE and self.code.widths[value] is Width.NARROW:
            value = self.code.compute("extend.s32" if is_signed else "extend.u32", Width.WIDE, value)
        self.code.assign(register, value)

    # Statements

    def _walk(self, frame: Frame) -> None:
        self.frame, code, label = frame, self.code, ""
        frame.open_scope(0)
        for index, text in enumerate(frame.function.statements):
            frame.index = index
            if text[0] == ".":
                self._directive(text, label)
            elif text[-1] == ":":
                if isinstance(meaning := frame.names[label := text[:-1].strip()], Label):
                    code.place(meaning)
            elif text == "{":
                frame.open_scope(frame.index + 1)
            elif text == "}":
                frame.close_scope()
            else:
                code.statement, start = Statement(text, frame.lines), len(code.instructions)
                try:
                    self._instruction(text)
                except Exception:  # Whatever we did not foresee in a statement, it is one that we lack.
                    del code.instructions[start:]
                    self.frame, code.statement = frame, Statement(text, frame.lines)
                    code.emit(Op.UNKNOWN, [], [])  # It matters only if a thread gets there.
                code.guard, code.guard_flags = ZERO, 0
        code.place(frame.end)

    def _directive(self, text: str, label: str) -> None:
        frame = self.frame
        if places := _PLACE.findall(text):
            here, *callers = places
            outer = (
                self._places.get(callers[0], ((int(callers[0][0]), int(callers[0][1])),)) if callers else ()
            )
            self._places[here] = ((int(here[0]), int(here[1])), *outer)
            frame.lines = self._places[here] + frame.outer_lines
        elif declared := _DECLARATION.fullmatch(text):
            if not re.fullmatch(r"pred|[a-z]+(8|16|32|64)(x2)?", declared[1]):
                return
            meaning = Declared(width_of(declared[1]))
            for stem, count in re.findall(r"([%\w$]+)\s*(?:<(\d+)>)?", declared[2]):
                for name in [f"{stem}{index}" for index in range(int(count))] if count else [stem]:
                    frame.declare(name, meaning)
        elif text.startswith(".branchtargets"):
            frame.declare(label, re.findall(r"[\w$]+", text)[1:])
        elif not text.startswith(".callprototype"):
            for found in variables_in(text):
                if found.space is Space.SHARED:
                    variable = self._shared(found)
                elif found.space in (Space.LOCAL, Space.PARAM):
                    variable = self.variable(Space.LOCAL, found.name, found.size, frame.depth)
                else:
                    variable = self._variables.setdefault((frame.function, frame.index), found)
                frame.declare(found.name, Symbol(variable))

    def _instruction(self, text: str) -> None:
        if not (parts := _INSTRUCTION.fullmatch(text)):
            raise Unsupported
        negated, guard, opcode, rest = parts.groups()
        if guard:
            self.code.guard, self.code.guard_flags = self.read(guard, "pred"), Flag.NEGATED if negated else 0
        if opcode not in self._forms:
            form = Form.of(opcode)
            self._forms[opcode] = form, next((rule for rule in self._rules if rule.covers(form)), None)
        form, rule = self._forms[opcode]
        if not rule:
            raise Unsupported
        rule.lower(self, form, [operand.rstrip() for operand in _OPERAND.findall(rest)])
