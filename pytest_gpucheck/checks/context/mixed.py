"""The finding for a test that fails on tensors from two devices."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Iterator
from types import FrameType

import torch

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.api.sources import Sources, origin_of
from pytest_gpucheck.device.mixing import Operand
from pytest_gpucheck.device.simulation import Origins
from pytest_gpucheck.device.tap.tap import Tap

_DEVICE = re.compile(r"\bcuda(?::\d+)?|\bcpu\b")
_VARIABLE = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")
_MOST_TENSORS = 4
_LISTS = "Its parent moves it only from an attribute, an nn.ModuleList or an nn.ModuleDict"


def finding(
    error: BaseException,
    origins: Origins | None,
    tap: Tap | None,
    sources: Sources,
    test: Location,
) -> Finding:
    """Only the simulator has `origins`."""

    def stack_of(site: int) -> tuple[Location, ...]:
        return tap.stack(site, sources) if tap else ()

    frames = list(reversed(list(traceback.walk_tb(error.__traceback__))))
    own = next((frame for frame, _ in frames if origin_of(frame.f_code.co_filename) == "user"), None)
    stack = sources.raised_at(error)
    at = stack[0] if stack else test
    operator, operands = origins.refused(error) if origins else ("", [])
    variables = list(_variables(own, at.source, origins)) if origins and own else []
    operands = _one_of_each_first(operands or variables)
    if len({one.device for one in operands}) < 2:
        operands = []
    names = {one: _variable_for(one, variables) for one in operands}
    devices = [one.device for one in operands] or _DEVICE.findall(str(error).partition("\n")[0])
    listed = " and ".join(dict.fromkeys(devices)) if len(set(devices)) > 1 else "two devices"
    evidence = [Evidence(f"Refused by {operator}" if operator else "Refused by torch", stack)]
    for one in operands:
        made = stack_of(one.site)[:3]
        name = names[one] or (f"Argument {one.name}" if operator else one.name)
        where = "made at" if made else "made outside torch, or before gpucheck started"
        evidence.append(Evidence(f"{name}: {one.kind} on {one.device}, {where}", made))
    stray, home = _stray_and_home(operands)
    made_at = next(iter(stack_of(stray.site)), None) if stray else None
    if stray and home and made_at:
        device = (
            f"{names[home]}.device"
            if names[home] and made_at.function == at.function and _is_older(home, stray)
            else f'"{home.device}"'
        )
        fix = _fix(names[stray], made_at, device, _holder(stray, frames, origins))
    elif stray and home:
        fix = (
            f'before {at}, move {names[stray] or "the tensor"} from {stray.device} with .to("{home.device}")'
        )
    else:
        fix = "make each tensor on the device of the others, with device=other.device, or move it with .to()"
        fix += "" if origins else ".\nThe simulated GPU can tell where each was made (--gpucheck-device=sim)"
    return Finding(
        "mixed-devices",
        f"{at} uses tensors from {listed} in one operator",
        at,
        tuple(evidence),
        "an operator takes its tensors from one device, and torch does not move them there by itself.",
        fix,
        details={"devices": list(dict.fromkeys(devices))},
        fix_at=made_at if made_at != at else None,
    )


def _fix(name: str, made_at: Location, device: str, holder: str) -> str:
    if holder == "registered":
        return f"move the module that {made_at} makes, with .to({device}), before you call it.\n{_LISTS}"
    if holder == "attribute":
        return (
            f"at {made_at}, keep the tensor with self.register_buffer(...) or as an nn.Parameter.\n"
            "A module's .to() and .cuda() move no other attribute, and nothing inside a plain list or dict"
        )
    return f"at {made_at}, make {name or 'the tensor'} with device={device}, or move it with .to({device})"


def _one_of_each_first(operands: list[Operand]) -> list[Operand]:
    firsts = {one.device: one for one in reversed(operands)}.values()
    kept = list(dict.fromkeys([*firsts, *operands]))[:_MOST_TENSORS]
    return [one for one in dict.fromkeys(operands) if one in kept]


def _stray_and_home(operands: list[Operand]) -> tuple[Operand | None, Operand | None]:
    """A tensor on the host is the one that was forgotten, and otherwise one away from the first."""
    home = next((one for one in operands if one.device != "cpu"), None)
    others = [one for one in operands if home and one.device != home.device]
    return min(others, key=lambda one: one.device != "cpu", default=None), home


def _is_older(one: Operand, other: Operand) -> bool:
    """Sites are numbered as the program reaches them."""
    return 0 < one.site <= other.site


def _is_same(one: Operand, other: Operand | None) -> bool:
    return bool(other and (one.site, one.device) == (other.site, other.device))


def _variable_for(operand: Operand, variables: list[Operand]) -> str:
    names = {one.name for one in variables if _is_same(operand, one) and operand.kind == one.kind}
    return names.pop() if len(names) == 1 else ""


def _variables(frame: FrameType, source: str, origins: Origins) -> Iterator[Operand]:
    """The tensors that the line names. It runs none of the user's code, such as a property."""
    for text in dict.fromkeys(_VARIABLE.findall(source)):
        name, *attributes = text.split(".")
        value = frame.f_locals.get(name, frame.f_globals.get(name))
        for attribute in attributes:
            if isinstance(value, torch.Tensor):
                break
            name, value = f"{name}.{attribute}", _attribute(value, attribute)
        if one := origins.of(name, value):
            yield one


def _attribute(owner: object, name: str) -> object:
    if isinstance(owner, torch.nn.Module):
        for table in (owner._parameters, owner._buffers, owner._modules):
            if name in table:
                return table[name]
    return inspect.getattr_static(owner, name, None)


def _holder(stray: Operand, frames: list[tuple[FrameType, int]], origins: Origins | None) -> str:
    """How a running module keeps this tensor: "registered", as a plain "attribute", or not at all."""
    assert origins

    def has(values: object) -> bool:
        if isinstance(values, torch.nn.Module):
            values = [*values._parameters.values(), *values._buffers.values()]
        members = (
            values.values() if type(values) is dict else values if type(values) in (list, tuple) else [values]
        )
        return any(_is_same(stray, origins.of("", one)) for one in members)  # type: ignore[attr-defined]

    for frame, _ in frames:
        if isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
            if has(module):
                return "registered"
            if any(map(has, vars(module).values())):
                return "attribute"
    return ""
