"""Finds the user's lines behind what torch is computing or deciding."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.fx.interpreter
import torch.fx.traceback
from torch._guards import TracingContext

from pytest_gpucheck.api import sources
from pytest_gpucheck.api.sources import origin_of
from pytest_gpucheck.checks.guards.obligation import Stack

# Frames, innermost first, or the text that an FX node keeps of them.
Place = tuple[tuple[str, int, str], ...] | str
_DEEPEST_STACK = 6
_NEAR = 20  # The user's own arithmetic and branches are within this many frames of a hook.
_PASSED_OVER: set[str] = set()  # Files of libraries.


class _Operator(threading.local):
    """The one of torch's own operators whose shapes this thread is working out."""

    is_running = False
    place: Place | None = None


_operator = _Operator()


def sharing_one_place(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the fake tensors' dispatch. Most decisions are taken in there, some 40 frames from the user's.

    Only a custom operator can run the user's code, so any other needs one walk of the stack at most.
    """

    def wrapper(mode: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _operator.is_running or getattr(func, "namespace", "") not in ("aten", "prims"):
            return dispatch(mode, func, *args, **kwargs)
        _operator.is_running = True
        try:
            return dispatch(mode, func, *args, **kwargs)
        finally:
            _operator.is_running, _operator.place = False, None

    return wrapper


def current_place() -> Place:
    if not _operator.is_running:
        return _walk(_NEAR, sys.maxsize, _DEEPEST_STACK)
    if (place := _operator.place) is None:
        place = _operator.place = _walk(_NEAR, sys.maxsize, _DEEPEST_STACK)
    return place


def place_of_arithmetic() -> Place:
    """Nothing if it is far away: the node of the graph that uses the result then gives the line."""
    return current_place() if _operator.is_running else _walk(_NEAR, _NEAR, 1)


def current_stack() -> Stack:
    return user_frames(_walk(sys.maxsize, sys.maxsize, _DEEPEST_STACK))


def _walk(near: int, far: int, depth: int) -> Place:
    """Up to `depth` of the user's frames if the first is `near`, only that one up to `far`, and then none."""
    context = TracingContext.try_get()
    if context and context.loc_in_frame:  # Dynamo reads the user's code, which is not on the real stack.
        callers = context.frame_summary_stack
        return (context.loc_in_frame, *[(f.filename, f.lineno or 0, f.name) for f in reversed(callers)])
    frames: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe(3)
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
    frames = sources.user_frames(sys._getframe(), limit=None, also_stop_in="")
    return frames[-1][0] if frames else ""


def user_frames(place: Place) -> Stack:
    frames: Any = place
    if isinstance(place, str):
        lines = (line.strip().split(", ") for line in reversed(place.splitlines()))
        heads = [parts for parts in lines if len(parts) == 3 and parts[0].startswith('File "')]
        frames = [(file[6:-1], int(line[5:]), function[3:]) for file, line, function in heads]
    return [frame for frame in frames if origin_of(frame[0]) == "user"][:_DEEPEST_STACK]
