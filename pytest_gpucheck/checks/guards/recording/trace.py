"""What was computed and decided under one of torch's shape environments, before any simplification."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.fx.interpreter
import torch.fx.traceback
from torch._guards import TracingContext
from torch.fx.experimental.sym_node import SymNode

from pytest_gpucheck.checks.guards.obligation import Stack
from pytest_gpucheck.sources import origin_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SHADOW = "_gpucheck_shadow"  # The attribute of a SymNode; None on the class.
# Frames, innermost first, or the text that an FX node keeps of them.
Place = tuple[tuple[str, int, str], ...] | str
_DEEPEST_STACK = 6
_NEAR = 20  # The user's own arithmetic and branches are within this many frames of a hook.
# The line of a condition is that of the decision on it.
_CONDITIONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"))
_PASSED_OVER: set[str] = set()  # Files of libraries.


class Shadow:
    """The meaning of a symbolic value. With no operation, `simplified` is all that is known of it."""

    __slots__ = ("operands", "operation", "outcome", "place", "results", "simplified", "truth")

    def __init__(self, operation: str, operands: tuple[Shadow, ...], simplified: Any, place: Place) -> None:
        self.operation = operation
        self.operands = operands
        self.simplified = simplified  # A SymPy expression or a Python number.
        self.place = place
        # What has been recorded of it, for the hooks' short paths.
        self.results: dict[tuple[Any, ...], Shadow] = {}
        self.outcome: Any = None  # A decision on it, as SymPy's value,
        self.truth: Any = None  # and as Python's.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Nothing of ours gets into a pickle or a deep copy.


class Decision(NamedTuple):
    subject: Shadow
    outcome: bool | int | float
    simplified: Any
    place: Place
    guarded: bool


class Computed(NamedTuple):
    simplified: Any
    is_size: bool
    place: Place


class Trace:
    def __init__(self) -> None:
        self.decisions: dict[tuple[Shadow, Any], Decision] = {}
        self.computed: dict[Shadow, Computed] = {}
        self.from_data: dict[Any, Place] = {}  # Where each data-dependent symbol was made.
        self.cache_hits = 0  # Torch's count of them when the backend was called.
        self._shadows: dict[tuple[Any, ...], Shadow] = {}
        self._guards_seen = 0

    def leaf(self, value: Any) -> Shadow:
        key = (type(value), value)  # 1, 1.0 and True are equal.
        if (shadow := self._shadows.get(key)) is None:
            shadow = self._shadows[key] = Shadow("", (), value, ())
        return shadow

    def shadow_of(self, value: Any) -> Shadow:
        """Of a SymNode, or of a Python number. One that torch built straight from SymPy is taken on trust."""
        if type(value) is not SymNode:
            return self.leaf(value)
        node: Any = value
        if node.constant is not None:
            return self.leaf(node.constant)
        shadow: Shadow | None = node._gpucheck_shadow
        if shadow is None:
            shadow = node._gpucheck_shadow = self.leaf(node._expr)
        return shadow

    def operation(self, name: str, operands: tuple[Shadow, ...], simplified: Any) -> Shadow:
        if (shadow := self._shadows.get((name, operands))) is None:
            place = () if name in _CONDITIONS else current_place(far=_NEAR, depth=1)
            shadow = self._shadows[name, operands] = Shadow(name, operands, simplified, place)
        return shadow

    def decide(self, subject: Shadow, outcome: bool | int | float, simplified: Any, env: Any) -> bool:
        """Returns whether the decision is on record."""
        if (subject, outcome) not in self.decisions:
            if env._suppress_guards_tls():
                return False
            guarded, self._guards_seen = len(env.guards) > self._guards_seen, len(env.guards)
            decision = Decision(subject, outcome, simplified, current_place(), guarded)
            self.decisions[subject, outcome] = decision
        return True

    def note_results(self, module: Any, key: str) -> None:
        """Notes the sizes of a graph's tensors, and the numbers that its tensor operations are given."""
        for node, value, is_size in _results(module, key):
            shadow = getattr(value.node, SHADOW, None)
            known = self.computed.get(shadow) if shadow else None
            if shadow and shadow.operation and (not known or is_size > known.is_size):
                place = shadow.place or node.meta.get("stack_trace") or ()
                self.computed[shadow] = Computed(value.node._expr, is_size, place)


def _results(module: Any, key: str) -> Iterator[tuple[Any, Any, bool]]:
    for graph in (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in graph.nodes:
            value = node.meta.get(key)
            if isinstance(value, SYMBOLIC):
                if any(_uses_as_data(user, key) for user in node.users):
                    yield node, value, False
                continue
            for tensor in value if isinstance(value, (tuple, list)) else (value,):
                if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
                    yield from ((node, n, True) for n in tensor.shape if isinstance(n, torch.SymInt))


def _uses_as_data(node: Any, key: str) -> bool:
    return node.op == "output" or isinstance(node.meta.get(key), (torch.Tensor, tuple, list))


def current_place(near: int = _NEAR, far: int = sys.maxsize, depth: int = _DEEPEST_STACK) -> Place:
    """Up to `depth` of the user's frames if the first is `near`, only that one up to `far`, and then none.

    Walking the stack is most of what recording costs, and most walks start deep inside torch.
    """
    context = TracingContext.try_get()
    if context and context.loc_in_frame:  # Dynamo reads the user's code, which is not on the real stack.
        callers = context.frame_summary_stack
        return (context.loc_in_frame, *[(f.filename, f.lineno or 0, f.name) for f in reversed(callers)])
    frames: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe(2)
    for distance in range(far):
        if frame is None:
            break
        filename = frame.f_code.co_filename
        if filename not in _PASSED_OVER:
            origin = origin_of(filename)
            if origin == "runner":
                break
            if origin == "user":
                frames.append((filename, frame.f_lineno, frame.f_code.co_name))
                if len(frames) == depth or (len(frames) == 1 and distance > near):
                    break
            elif filename != torch.fx.interpreter.__file__:
                _PASSED_OVER.add(filename)
            elif not frames:  # A backend is retracing a graph, whose nodes know the user's lines.
                return torch.fx.traceback.get_current_meta().get("stack_trace") or ()
        frame = frame.f_back
    return tuple(frames)


def outermost_file() -> str:
    """The user's file that pytest is running or importing."""
    found = ""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        origin = origin_of(frame.f_code.co_filename)
        if origin == "runner":
            break
        if origin == "user":
            found = frame.f_code.co_filename
    return found


def user_frames(place: Place) -> Stack:
    frames: Any = place
    if isinstance(place, str):
        lines = (line.strip().split(", ") for line in reversed(place.splitlines()))
        heads = [parts for parts in lines if len(parts) == 3 and parts[0].startswith('File "')]
        frames = [(file[6:-1], int(line[5:]), function[3:]) for file, line, function in heads]
    return [frame for frame in frames if origin_of(frame[0]) == "user"][:_DEEPEST_STACK]
