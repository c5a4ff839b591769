"""Barriers, and the instructions in which a warp's lanes trade values."""

from __future__ import annotations

from pytest_gpucheck.device.simulator.ptx.interface import Exchange, Flag, Op, Width
from pytest_gpucheck.device.simulator.ptx.lowering.code import ZERO, Register
from pytest_gpucheck.device.simulator.ptx.lowering.conversions import unpack
from pytest_gpucheck.device.simulator.ptx.lowering.forms import Form
from pytest_gpucheck.device.simulator.ptx.lowering.functions import Lowering, Rule

NARROW, PREDICATE = Width.NARROW, Width.PREDICATE


def _barrier(to: Lowering, form: Form, operands: list[str]) -> None:
    code = to.code
    if "warp" in form:
        code.emit(Op.SYNC_WARP, [], [to.read(operands[0], "b32")])
        return
    target, vote = (operands.pop(0), to.read(operands.pop(), "pred")) if "red" in form else ("", ZERO)
    barrier, count = [*(to.read(each, "u32") for each in operands), ZERO][:2]
    tally = code.register() if target else ZERO
    flags = Flag.ALIGNED * (form.op == "bar" or "aligned" in form)
    code.emit(
        Op.ARRIVE if "arrive" in form else Op.BARRIER, [tally], [barrier, count, vote], "", flags, to.site()
    )
    if target:
        threads = unpack(to, tally, "and" in form, 16)  # Those that agree, or those that do not.
        test = "eq.b32" if "and" in form else "ne.b32"
        to.write(target, threads if "popc" in form else code.compute(test, PREDICATE, threads, ZERO))


def _targets(to: Lowering, text: str, width: Width) -> list[Register]:
    first, _, second = text.partition("|")
    return [to.target(first.strip(), width), to.target(second.strip(), PREDICATE)]


def _mode(form: Form) -> str:
    return next(word for word in form.words if word != "sync").upper()


def _shuffle(to: Lowering, form: Form, operands: list[str]) -> None:
    value, lane, limits, mask = (to.read(each, "b32") for each in operands[1:])
    targets = _targets(to, operands[0], NARROW)
    to.code.emit(Op.SHUFFLE, targets, [value, lane, limits, mask], number=Exchange[_mode(form)])


def _vote(to: Lowering, form: Form, operands: list[str]) -> None:
    mode = _mode(form)
    if form.op == "match":
        mode = f"MATCH_{mode}"
    elif mode in ("MIN", "MAX"):
        mode = f"{mode}_{form.type.upper()}"
    inputs = [to.read(operands[1], "pred" if form.op == "vote" else form.type), to.read(operands[2], "b32")]
    targets = _targets(to, operands[0], PREDICATE if form.type == "pred" else NARROW)
    to.code.emit(Op.VOTE, targets, inputs, number=Exchange[mode])


def _active_mask(to: Lowering, form: Form, operands: list[str]) -> None:
    to.code.emit(Op.ACTIVE_MASK, [to.target(operands[0], NARROW)], [])


RULES = (
    Rule("bar barrier", _barrier, "cta|sync|aligned|warp|arrive|red|popc|and|or"),
    Rule("shfl", _shuffle, "sync|up|down|bfly|idx"),
    Rule("vote match", _vote, "sync|ballot|any|all|uni"),
    Rule("redux", _vote, "sync|add|min|max|and|or|xor", "[usb]32"),
    Rule("activemask", _active_mask),
)
