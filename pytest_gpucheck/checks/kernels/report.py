"""Turns a hazard into a finding."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.checks.kernels import advice, places, tensors
from pytest_gpucheck.device.kernel_events import Cause, Hazard, Step, Triple
from pytest_gpucheck.device.kernel_names import short_name

_VERBS = {"read": "reads", "write": "writes", "atomic": "updates", "wait": "waits"}
_NOUNS = {"read": "read", "write": "write", "atomic": "atomic update", "wait": "wait"}
_SPACES = {
    "shared": "shared array",
    "local": "local array",
    "const": "constant array",
    "param": "parameter",
    "global": "variable",
}
_AT_THE_LAUNCH = (Cause.OTHER_DEVICE, Cause.TRIALS_CHANGE_RESULT)
_NO_LINES = (
    "The binary has no line numbers. To see the kernel's line, build it with NVCC_APPEND_FLAGS=-lineinfo."
)


def finding(hazard: Hazard, launch: tuple[Location, ...], sources: Sources) -> Finding:
    hazard = _with_its_tensor(hazard)
    name = _name(hazard)
    here, there = (places.stack(step, hazard.kernel, sources) for step in (hazard.access, hazard.other))
    at = here[0] if here and hazard.cause not in _AT_THE_LAUNCH else launch[0]
    related = there[0] if there else None
    evidence = []
    if hazard.access:
        evidence.append(Evidence(_step(hazard, hazard.access, hazard.size).capitalize(), here))
    if hazard.other:
        evidence.append(Evidence(_other(hazard, hazard.other), there))
    evidence.append(Evidence(_launch(hazard), launch))
    if memory := _memory(hazard, name):
        evidence.append(Evidence(memory))
    if hazard.access and not (hazard.access.lines or hazard.is_triton or advice.is_copy(hazard)):
        evidence.append(Evidence(_NO_LINES))
    message = f"{at} {_what(hazard, name, related)}"
    why, fix = advice.why(hazard), advice.fix(hazard, name)
    return Finding(
        hazard.rule, message, at, tuple(evidence), why, fix, related, details=_details(hazard, name)
    )


def _with_its_tensor(hazard: Hazard) -> Hazard:
    memory = hazard.memory
    if hazard.argument or not memory or memory.name or memory.space != "global":
        return hazard
    if not (tensor := tensors.tensor_in(memory, hazard.pointer)):
        return hazard
    return replace(hazard, argument=tensor, index=tensor.index_at(memory.address + hazard.offset))


def _name(hazard: Hazard) -> str:
    if hazard.argument and hazard.argument.name:
        return hazard.argument.name
    if hazard.memory and hazard.memory.name:
        is_the_compilers = hazard.is_triton or hazard.memory.space in ("local", "param")
        return "" if is_the_compilers else short_name(hazard.memory.name)
    return places.parameter_name(hazard)


def _kind(hazard: Hazard) -> str:
    memory = hazard.memory
    return _SPACES[memory.space] if memory and (memory.name or memory.space != "global") else "tensor"


def _what(hazard: Hazard, name: str, related: Location | None) -> str:
    """What the blamed line does."""
    kernel, verb = short_name(hazard.kernel), _VERBS[hazard.access.action] if hazard.access else ""
    thing = f"the {_kind(hazard)} {name}" if name else f"a {_kind(hazard)}"
    elsewhere = f" at {related}" if related else ""
    match hazard.cause:
        case Cause.OTHER_DEVICE:
            owner = hazard.memory.device if hazard.memory else "?"
            return f"launches {kernel} on cuda:{hazard.device}, and it {verb} {thing} on cuda:{owner}"
        case Cause.TRIALS_CHANGE_RESULT:
            return f"launches {kernel}, whose autotuning changes {thing}"
        case Cause.OUTSIDE_MEMORY | Cause.OUTSIDE_VIEW:
            what = f"{verb} outside {thing}"
        case Cause.WILD_ADDRESS:
            what = f"{verb} through a pointer{f' ({name})' * bool(name)} that leads to no GPU memory"
        case Cause.RACE:
            assert hazard.other
            what = f"{verb} {thing} where another thread {_VERBS[hazard.other.action]} it{elsewhere}"
        case Cause.DIFFERENT_BARRIERS:
            what = f"waits at a barrier while other threads wait at another one{elsewhere}"
        case Cause.BARRIER_NEVER_REACHED:
            what = "waits for threads that never come"
        case Cause.NOT_IN_MASK:
            what = "passes a mask that leaves out the lane itself"
        case Cause.ABSENT_LANE:
            what = "shuffles a value from a lane that takes no part"
        case Cause.MISALIGNED:
            what = f"{verb} {hazard.size} bytes of {thing} at an address that is no multiple of {hazard.size}"
        case _:
            what = f"reads a part of {thing} that its block never wrote"
    return f"{what}, in {kernel}"


def _place(triple: Triple, shape: Triple) -> str:
    """With as many axes as the launch uses."""
    axes = max((axis + 1 for axis, size in enumerate(shape) if size > 1), default=1)
    return str(triple[0]) if axes == 1 else str(tuple(triple[:axes]))


def _thread(hazard: Hazard, step: Step) -> str:
    unit = "program" if hazard.is_triton else "block"
    return f"thread {_place(step.thread, hazard.block_shape)} of {unit} {_place(step.block, hazard.grid)}"


def _step(hazard: Hazard, step: Step, size: int = 0) -> str:
    what = _NOUNS[step.action] + (f" of {counted(size, 'byte')}" if size and step.action != "wait" else "")
    return what if advice.is_copy(hazard) else f"{what} by {_thread(hazard, step)}"


def _other(hazard: Hazard, step: Step) -> str:
    if hazard.cause is Cause.ABSENT_LANE:
        return f"The value comes from {_thread(hazard, step)}, which takes no part"
    return f"{'Conflicting' if hazard.cause is Cause.RACE else 'Another'} {_step(hazard, step)}"


def _launch(hazard: Hazard) -> str:
    where = f"on cuda:{hazard.device} (simulated)"
    if advice.is_copy(hazard):
        return f"Called {where}"
    if not hazard.access:
        return f"Launched {where}"
    grid, block = (_place(shape, shape) for shape in (hazard.grid, hazard.block_shape))
    unit = ("program" if hazard.is_triton else "block") + "s" * (grid != "1")
    return f"Launched {where} as {grid} {unit} of {block} thread{'s' * (block != '1')}"


def _memory(hazard: Hazard, name: str) -> str:
    tensor, memory = hazard.argument, hazard.memory
    if tensor:
        size = f"{tensor.dtype}{list(tensor.shape)} with strides {tuple(tensor.strides)}"
    elif memory:
        size = f"{counted(memory.size, 'byte')} long"
    else:
        return ""
    text = f"The {_kind(hazard)}{f' {name}' * bool(name)} is {size}."
    if tensor and hazard.index is not None and not advice.is_copy(hazard):
        return f"{text} The access is at index {list(hazard.index)}."
    if memory and hazard.access:
        whose = " of its storage" if tensor else ""
        return f"{text} The access is at bytes {hazard.offset} to {hazard.offset + hazard.size - 1}{whose}."
    return text


def _details(hazard: Hazard, name: str) -> dict[str, Any]:
    details: dict[str, Any] = {"kernel": short_name(hazard.kernel), "argument": name}
    for key, step in (("access", hazard.access), ("other", hazard.other)):
        if step:
            details[key] = {"action": step.action, "block": list(step.block), "thread": list(step.thread)}
    if tensor := hazard.argument:
        details |= {"dtype": tensor.dtype, "shape": list(tensor.shape), "strides": list(tensor.strides)}
    if hazard.index is not None:
        details["index"] = list(hazard.index)
    return details
