"""Where a birth happened: the user's lines, and the name of the module that was running."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.api.sources import Sources, origin_of, outwards
from pytest_gpucheck.checks.numerics.births import native, operators
from pytest_gpucheck.checks.numerics.births.calls import Call
from pytest_gpucheck.checks.numerics.births.wording import Place
from pytest_gpucheck.instrument.build import torch_folder

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
AMP = str(torch_folder() / "amp") + os.sep
_OPTIMIZERS = str(torch_folder() / "optim") + os.sep
_SHOWN_FRAMES = 6
_INSPECTS_NUMBERS = re.compile(
    r"""(\b(math|np|numpy)\.|(?<![\w.]))(is(nan|inf|finite|posinf|neginf)|nan(_to_num|mean|sum|max|min))\(
    | (==|!=|approx\(|assert\w*Equal\().*\b(inf|nan)\b
    | (np|numpy)\.testing\.assert_ | nan_ok=True""",
    re.VERBOSE,
)


class Frame(NamedTuple):
    code: CodeType
    line: int
    module: torch.nn.Module | None


def caller() -> FrameType | None:
    """The innermost frame that is not ours. Autograd's own threads have none."""
    frame: FrameType | None = sys._getframe()
    while frame and origin_of(frame.f_code.co_filename) == "plugin":
        frame = frame.f_back
    return frame


def is_made_by_grad_scaler(node: Any) -> bool:
    frames = native.module().origin(node._sequence_nr())
    return bool(frames) and frames[0][0].co_filename.startswith(AMP)


def will_inspect_numbers(frame: FrameType | None) -> bool:
    """We cannot follow a value into Python or NumPy, but we can read what the running functions do next."""
    return any(
        _last_inspection(outer.f_code) >= outer.f_lineno
        for outer in outwards(frame)
        if origin_of(outer.f_code.co_filename) == "user"
    )


@functools.lru_cache(maxsize=1024)
def _last_inspection(code: CodeType) -> int:
    lines = {line for _, _, line in code.co_lines() if line}
    texts = {line: linecache.getline(code.co_filename, line).partition("#")[0] for line in lines}
    # The value may be an argument some lines further down, within the same statement.
    return max((line + 2 for line, text in texts.items() if _INSPECTS_NUMBERS.search(text)), default=0)


class Places:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.line_of_test: Callable[[], Location] = lambda: Location("", 0)

    def of_running_code(self, call: Call | None = None, otherwise: Place | None = None) -> Place:
        running = list(outwards(caller()))
        frames = [
            Frame(f.f_code, f.f_lineno, f.f_locals.get("self") if f.f_code is MODULE_CALL else None)
            for f in running
        ]
        user = next((f for f in running if origin_of(f.f_code.co_filename) == "user"), None)
        return self._place(frames, user and (user.f_code, user.f_lasti), "", call, otherwise)

    def of_node(self, node: Any, step: Hashable, call: Call, otherwise: Place) -> Place:
        frames = [
            Frame(code, _line_at(code, offset), module and module())
            for code, offset, module in native.module().origin(node._sequence_nr())
        ]
        return self._place(frames, step, node.name(), call, otherwise)

    def _place(
        self, frames: list[Frame], step: Hashable, node: str, call: Call | None, otherwise: Place | None
    ) -> Place:
        own = [frame for frame in frames if origin_of(frame.code.co_filename) == "user"]
        stack = tuple(
            self.sources.locate(code.co_filename, line, code.co_name) for code, line, _ in own[:_SHOWN_FRAMES]
        )
        return Place(
            stack or (otherwise.stack if otherwise else (self.line_of_test(),)),
            step,
            _module_name(frame.module for frame in frames),
            node,
            in_optimizer=any(frame.code.co_filename.startswith(_OPTIMIZERS) for frame in frames),
            elementwise=call is not None and _is_elementwise(call.operation),
        )


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def _module_name(innermost_first: Iterable[torch.nn.Module | None]) -> str:
    modules = [module for module in innermost_first if module is not None]
    if not modules:
        return ""
    kind = type(modules[0]).__name__
    for outer in reversed(modules):
        for name, module in outer.named_modules():
            if module is modules[0] and name:
                return f"{kind} '{name}'"
    return kind


@functools.cache
def _is_elementwise(operation: str) -> bool:
    packet = getattr(torch.ops.aten, operation, None)
    overloads = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    aliases = ("divide", "multiply", "subtract", "floor_divide", "arccos", "arcsin", "arctanh")
    return operation in (*operators.CASTS, *aliases) or any(torch.Tag.pointwise in x.tags for x in overloads)
