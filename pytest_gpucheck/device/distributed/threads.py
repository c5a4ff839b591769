"""Whether a thread of this process could still make a call, while others wait for their peers."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Collection, Container
from types import FrameType

# Threads that stay busy, and run none of the program's code. Each is known by a function on its stack.
_HOUSEKEEPING = re.compile(
    r"pytest_gpucheck\.[\w.]+:(_answer|_take_in)|tqdm\._monitor:run|[\w.]+:_thread_receiver"
    r"|multiprocessing\.resource_sharer:_serve|torch\.utils\.data\._utils\.pin_memory:_pin_memory_loop"
    r"|torch\._inductor\.compile_worker\.\w+:\w+|torch\.testing\._internal\.common_distributed:_event_listener"
    r"|tensorboardX?\.[\w.]*event_file_writer:run"
)


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def _waits_for_another_thread(frame: FrameType, alive: Container[int]) -> bool:
    """With no timeout, and not woken yet. `frame` is the thread's innermost."""
    name = _name(frame)
    if name in ("torch.autograd.graph:_engine_run_backward", "threading:_shutdown"):
        return True
    if name == "concurrent.futures.thread:_worker":
        return bool(frame.f_locals["work_queue"].empty())
    if name in ("threading:join", "threading:_wait_for_tstate_lock"):
        return frame.f_locals["timeout"] in (None, -1) and frame.f_locals["self"].ident in alive
    if name == "threading:wait":  # A condition's, which events and queues use too.
        values = frame.f_locals
        return values["timeout"] is None and values.get("waiter") in getattr(values["self"], "_waiters", ())
    return False


def _keeps_house(frame: FrameType | None) -> bool:
    while frame and not _HOUSEKEEPING.fullmatch(_name(frame)):
        frame = frame.f_back
    return frame is not None


def are_idle_except(waiting: Collection[int]) -> bool:
    frames = sys._current_frames()
    alive = set(frames)
    # This frame is among them, and that cycle would keep the callers' tensors alive.
    frames = {thread: frames[thread] for thread in alive.difference(waiting, [threading.get_ident()])}
    return all(_waits_for_another_thread(frame, alive) or _keeps_house(frame) for frame in frames.values())
