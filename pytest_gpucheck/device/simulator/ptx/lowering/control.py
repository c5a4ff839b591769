"""Branches, calls and the ends of threads."""

from __future__ import annotations

from pytest_gpucheck.device.simulator.ptx.interface import Flag, Op, Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Label, Register
from pytest_gpucheck.device.simulator.ptx.lowering.forms import Form, members
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering, Rule
from pytest_gpucheck.device.simulator.ptx.lowering.transfers import load_argument, store_result
from pytest_gpucheck.device.simulator.ptx.reading import Unsupported


def _label(to: Lowering, name: str) -> Label:
    if not isinstance(label := to.frame.names[name], Label):
        raise Unsupported
    return label


def _jump(to: Lowering, label: Label, guard: Register = ZERO, flags: int = 0) -> None:
    """It ends the statement's own guard."""
    to.code.guard, to.code.guard_flags = guard, flags
    to.code.emit(Op.BRANCH, [], [], target=label)
    to.code.guard, to.code.guard_flags = ZERO, 0


def _skip_unless_guarded(to: Lowering) -> Label:
    after = Label()
    if to.code.guard:
        _jump(to, after, to.code.guard, to.code.guard_flags ^ Flag.NEGATED)
    return after


def _branch(to: Lowering, form: Form, operands: list[str]) -> None:
    to.code.emit(Op.BRANCH, [], [], target=_label(to, operands[0]))


def _branch_by_index(to: Lowering, form: Form, operands: list[str]) -> None:
    if not isinstance(names := to.frame.names[operands[1]], list):
        raise Unsupported
    code, index, after = to.code, to.read(operands[0], "u32"), _skip_unless_guarded(to)
    for number, name in enumerate(names):
        _jump(to, _label(to, name), code.compute("eq.b32", Width.PREDICATE, index, code.constant(number)))
    code.emit(Op.TRAP, [], [])
    code.place(after)


def _end(to: Lowering, form: Form, operands: list[str]) -> None:
    if form.op == "ret" and to.frame.caller:
        to.code.emit(Op.BRANCH, [], [], target=to.frame.end)
    else:
        to.code.emit(Op.TRAP if form.op == "trap" else Op.EXIT, [], [])


def _call(to: Lowering, form: Form, operands: list[str]) -> None:
    results = members(operands.pop(0)) if operands[0].startswith("(") else []
    name, code = operands[0], to.code
    arguments = members(operands[1]) if operands[1:] and operands[1].startswith("(") else []
    after = _skip_unless_guarded(to)
    if name == "vprintf":
        code.emit(Op.PRINT, [count := code.register()], [load_argument(to, each) for each in arguments])
        for result in results:
            store_result(to, result, count)
    elif name == "__assertfail":
        code.emit(Op.ASSERT, [], [load_argument(to, each) for each in arguments[:4]])
    elif (pointer := to.register(name)) is not None:
        _call_through(to, pointer, results + arguments, after)
    else:
        to.inline(to.text.functions[name], results + arguments)
    code.place(after)


def _call_through(to: Lowering, pointer: Register, actuals: list[str], after: Label) -> None:
    """Tries each function that it could be."""
    code = to.code
    sizes = [symbol.variable.size for name in actuals if (symbol := to.symbol(name))]
    for function in to.text.pointed_to:
        if [formal.size for formal in function.formals] == sizes and not to.copies_of(function):
            other, address = Label(), code.constant(function.address, Width.WIDE)
            _jump(to, other, code.compute("ne.b64", Width.PREDICATE, pointer, address))
            to.inline(function, actuals)
            _jump(to, after)
            code.place(other)
    code.emit(Op.UNKNOWN, [], [])


def _nothing(to: Lowering, form: Form, operands: list[str]) -> None:
    pass


RULES = (
    Rule("bra", _branch, "uni"),
    Rule("brx", _branch_by_index, "idx|uni"),
    Rule("ret exit trap", _end, "uni"),
    Rule("call", _call, "uni"),
    Rule("createpolicy prefetch prefetchu applypriority nanosleep pmevent", _nothing, ".*"),
)
