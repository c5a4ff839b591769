"""Instructions that use memory."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from pytest_gpucheck.device.simulator.ptx.interface import Flag, Op, Source, Space, Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Instruction, Register, generic_base
from pytest_gpucheck.device.simulator.ptx.lowering.conversions import pack, unpack
from pytest_gpucheck.device.simulator.ptx.lowering.forms import Form, bits_of, members, width_of
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering, Rule, Symbol
from pytest_gpucheck.device.simulator.ptx.lowering.integers import as_bits, as_number
from pytest_gpucheck.device.simulator.ptx.reading import Unsupported, number

NARROW, WIDE = Width.NARROW, Width.WIDE
SPACES = r"global|const|local|shared(::cta)?|param(::\w+)?"
_HINTS = r"nc|c[agsv]|lu|w[bt]|L[12]::\w+"
_ORDERS = r"weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys"
_WINDOWS = (Space.SHARED, Space.LOCAL, Space.PARAM)


class Address(NamedTuple):
    base: Register
    offset: int
    flags: int


def _space_in(form: Form) -> Space | None:
    names = (word.partition("::")[0].upper() for word in form.words)
    return next((Space[name] for name in names if name in Space.__members__), None)


def _split(text: str) -> tuple[str, int]:
    base, _, offset = text.strip("[] \t").partition("+")
    return base.strip(), int(offset.strip() or "0", 0)


def address_in(to: Lowering, form: Form, text: str, space: Space | None = None) -> Address:
    name, offset = _split(text)
    if symbol := to.symbol(name):
        in_window = symbol.variable.space in _WINDOWS
        return Address(
            to.address_of(symbol, NARROW if in_window else WIDE), offset, Flag.IN_WINDOW * in_window
        )
    if (base := to.register(name)) is None:
        base = to.read(name, "u64")
    return Address(base, offset, Flag.IN_WINDOW * ((_space_in(form) if space is None else space) in _WINDOWS))


def load(to: Lowering, address: Address, size: int, *targets: Register, flags: int = 0) -> None:
    to.code.emit(
        Op.LOAD, list(targets), [address.base, ZERO], "", address.flags | flags, address.offset, size
    )


def store(to: Lowering, address: Address, size: int, *values: Register, flags: int = 0) -> None:
    to.code.emit(Op.STORE, [], [address.base, ZERO, *values], "", address.flags | flags, address.offset, size)


def _call_parameter(to: Lowering, name: str) -> tuple[Address, int]:
    if not (symbol := to.symbol(name)):
        raise Unsupported
    return Address(to.address_of(symbol, NARROW), 0, Flag.IN_WINDOW), symbol.variable.size


def load_argument(to: Lowering, name: str) -> Register:
    address, size = _call_parameter(to, name)
    load(to, address, size, value := to.code.register(WIDE if size == 8 else NARROW))
    return value


def store_result(to: Lowering, name: str, value: Register) -> None:
    store(to, _call_parameter(to, name)[0], 4, value)


def _element_size(form: Form, count: int) -> int:
    size = bits_of(form.type) // 8
    if not size or count not in (1, 2, 4, 8) or size * count > 32:
        raise Unsupported
    return size


def _load(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind, width, names = to.code, form.type, width_of(form.type), members(operands[0])
    size, (name, offset) = _element_size(form, len(names)), _split(operands[1])
    needs_sign = kind[0] == "s" and size < 4
    symbol = to.symbol(name)
    if symbol and _is_parameter(symbol, offset, size * len(names)):
        starts = [symbol.offset + offset + index * size for index in range(len(names))]
        values = [code.initial(Source.PARAMETER, start, width, size) for start in starts]
    else:
        targets = [None if needs_sign else to.register(each) for each in names]
        values = [
            code.register(width) if each is None or code.widths[each] is not width else each
            for each in targets
        ]
        is_volatile = form.one_of("volatile", "relaxed", "acquire", "cv")
        load(to, address_in(to, form, operands[1]), size, *values, flags=Flag.VOLATILE * bool(is_volatile))
    for each, value in zip(names, values, strict=True):
        if value != to.register(each):
            to.write(each, to.extended(value, kind) if needs_sign else value, kind[0] == "s")


def _is_parameter(symbol: Symbol, offset: int, size: int) -> bool:
    """Such a load is the same in every thread, so a launch does it once."""
    return symbol.variable.space is Space.PARAM and 0 <= symbol.offset + offset <= symbol.variable.size - size


def _store(to: Lowering, form: Form, operands: list[str]) -> None:
    values = [to.read(each, form.type) for each in members(operands[1])]
    order = {"volatile": Flag.VOLATILE, "relaxed": Flag.STRONG, "release": Flag.STRONG | Flag.RELEASE}
    flags = order.get(form.one_of(*order), 0)
    store(to, address_in(to, form, operands[0]), _element_size(form, len(values)), *values, flags=flags)


def _atomic(to: Lowering, form: Form, operands: list[str]) -> None:
    code, kind = to.code, form.type.removesuffix("x2")
    target = operands.pop(0) if form.op == "atom" else "_"
    mode = form.one_of("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
    address, values = address_in(to, form, operands[0]), operands[1 : 3 if mode == "cas" else 2]
    if "f" in kind or bits_of(kind) == 16:
        name = f"{mode}.{kind}"
    else:
        name = f"{mode}.{as_number(kind) if mode in ('min', 'max') else as_bits(kind)}"
    # CUDA's own atomics name no order, yet code waits on them.
    flags = address.flags | Flag.ACQUIRE | Flag.RELEASE * bool(form.one_of("release", "acq_rel"))
    flags |= Flag.RETRIED * (mode in ("cas", "min", "max")) | Flag.REPLACES * (mode == "exch")
    flags |= Flag.COMPARES * (mode == "cas")
    inputs, size = [*(to.read(each, form.type) for each in values), ZERO][:2], bits_of(kind) // 8
    if kind == form.type:
        result = to.target(target, width_of(kind))
        code.emit(Op.ATOMIC, [result], [address.base, ZERO, *inputs], name, flags, address.offset, size)
        return
    halves = [code.register(), code.register()]
    for index, half in enumerate(halves):
        inputs_of_half = [address.base, ZERO, unpack(to, inputs[0], index, 16), ZERO]
        code.emit(
            Op.ATOMIC, [half], inputs_of_half, name, flags & ~Flag.ACQUIRE, address.offset + 2 * index, size
        )
    to.write(target, pack(to, halves, 16))


def _copy(to: Lowering, form: Form, operands: list[str]) -> None:
    code = to.code
    if form.one_of("commit_group", "wait_all"):
        code.emit(Op.COMMIT_COPIES, [], [])
    if form.one_of("wait_group", "wait_all"):
        code.emit(Op.WAIT_FOR_COPIES, [], [], number=number(operands[0]) if operands else 0)
    elif operands:
        if "L2::cache_hint" in form:
            operands.pop()
        target, size = address_in(to, form, operands[0], Space.SHARED), number(operands[2])
        source, offset, _ = address_in(to, form, operands[1], Space.GLOBAL)
        if offset:
            source = code.compute("add.b64", WIDE, source, code.constant(offset, WIDE))
        ignores = to.register(operands[-1])
        if ignores is not None and code.widths[ignores] is Width.PREDICATE:
            given = code.compute("selp.b32", NARROW, ZERO, code.constant(size), ignores)
        else:
            given = to.read(operands[-1], "u32")
        if size not in (4, 8, 16):
            raise Unsupported
        code.emit(
            Op.COPY, [], [target.base, ZERO, source, ZERO, given], "", target.flags, target.offset, size
        )


def _arrive(to: Lowering, address: Address, count: Register, drops: bool = False) -> Register:
    state, inputs = to.code.register(WIDE), [address.base, ZERO, count, count if drops else ZERO]
    to.code.emit(Op.ATOMIC, [state], inputs, "arrive", address.flags | Flag.RELEASE, address.offset, 8)
    return state


def _memory_barrier(to: Lowering, form: Form, operands: list[str]) -> None:
    """`mbarrier`, with the state that "arrive" in native/integers.cpp describes."""
    code, action = to.code, form.words[0]
    if action == "init":
        count = to.read(operands[1], "u32")
        store(to, address_in(to, form, operands[0]), 8, pack(to, [count, count], 32))
    elif action.startswith("arrive"):
        count = code.compute("extend.u32", WIDE, to.read(operands[2] if operands[2:] else "1", "u32"))
        to.write(operands[0], _arrive(to, address_in(to, form, operands[1]), count, action == "arrive_drop"))
    elif action == "test_wait":
        load(to, address_in(to, form, operands[1]), 8, state := code.register(WIDE), flags=Flag.VOLATILE)
        if "parity" in form:
            awaited = to.read(operands[2], "u32")
        else:
            awaited = _phase_of(to, to.read(operands[2], "b64"))
        to.write(operands[0], code.compute("ne.b32", Width.PREDICATE, _phase_of(to, state), awaited))


def _phase_of(to: Lowering, state: Register) -> Register:
    return to.code.compute("shr.u32", NARROW, unpack(to, state, 1, 32), to.code.constant(31))


def _copies_arrive(to: Lowering, form: Form, operands: list[str]) -> None:
    """The copies are complete at once, but only the barrier tells the other threads so."""
    to.code.emit(Op.COMMIT_COPIES, [], [])
    to.code.emit(Op.WAIT_FOR_COPIES, [], [])
    if "noinc" in form:
        _arrive(to, address_in(to, form, operands[0]), to.code.constant(1, WIDE))


def _convert_address(to: Lowering, form: Form, operands: list[str]) -> None:
    code, space, value = to.code, _space_in(form), to.read(operands[1], "u64")
    if space in _WINDOWS and "to" in form:
        value = code.compute("and.b64", WIDE, value, code.constant(2**32 - 1, WIDE))
    elif space is not None and space in _WINDOWS:
        value = code.compute("or.b64", WIDE, value, code.constant(generic_base(space), WIDE))
    to.write(operands[0], value)


def _is_in_space(to: Lowering, form: Form, operands: list[str]) -> None:
    code, space, value = to.code, _space_in(form), to.read(operands[1], "u64")
    top = code.compute("shr.u64", WIDE, value, code.constant(48))
    wanted = generic_base(space) >> 48 if space is not None and space in _WINDOWS else 0
    to.write(operands[0], code.compute("eq.b64", Width.PREDICATE, top, code.constant(wanted, WIDE)))


def _fence(to: Lowering, form: Form, operands: list[str]) -> None:
    to.code.emit(Op.FENCE, [], [])


def mark_atomics(instructions: list[Instruction]) -> None:
    """Takes ACQUIRE from those that nothing waits on, and marks the loops that stand for a narrow one."""
    used = {register for instruction in instructions for register in instruction.inputs}
    transfers = [one for one in instructions if one.op in (Op.LOAD, Op.ATOMIC)]
    for one in transfers:
        if one.op is Op.ATOMIC and one.outputs[0] not in used:
            one.flags &= ~Flag.ACQUIRE
    rounded = {one.outputs[0] for one in instructions if one.name == "and.b64" and one.op is Op.COMPUTE}
    for first, swap in itertools.pairwise(transfers):
        if (
            swap.flags & Flag.COMPARES
            and swap.size == 4
            and first.inputs[0] == swap.inputs[0] in rounded
            and first.outputs == [swap.inputs[2]]
        ):
            for one in (first, swap):
                one.flags = one.flags & ~(Flag.ACQUIRE | Flag.VOLATILE) | Flag.WIDENED


RULES = (
    Rule("ld ldu", _load, f"{SPACES}|{_HINTS}|{_ORDERS}|v[248]"),
    Rule("st", _store, f"{SPACES}|{_HINTS}|{_ORDERS}|v[248]"),
    Rule("atom red", _atomic, f"{SPACES}|{_HINTS}|{_ORDERS}|noftz|add|min|max|and|or|xor|exch|cas|inc|dec"),
    Rule("cp", _copy, f"async|{SPACES}|{_HINTS}|commit_group|wait_group|wait_all"),
    Rule("cp", _copies_arrive, f"async|mbarrier|arrive|noinc|{SPACES}"),
    Rule(
        "mbarrier",
        _memory_barrier,
        f"init|inval|arrive|arrive_drop|noComplete|test_wait|parity|{SPACES}|{_ORDERS}",
    ),
    Rule("cvta", _convert_address, f"to|{SPACES}", "u64"),
    Rule("isspacep", _is_in_space, "global|local|shared(::cta)?"),
    Rule("fence membar", _fence, "sc|acq_rel|acquire|release|cta|gl|gpu|sys"),
)
