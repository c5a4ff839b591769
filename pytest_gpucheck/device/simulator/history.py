"""Memory snapshots, in the layout of `torch.cuda.memory._snapshot`."""

from __future__ import annotations

import sys
import time
import traceback
from collections import defaultdict, deque
from typing import Any

from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import replace_bindings

_STATES = ("inactive", "active_allocated", "active_pending_free")

_frames: dict[int, list[dict[str, object]]] = {}  # By the serial number of a live allocation.
_traces: dict[int, deque[dict[str, object]]] = defaultdict(deque)
_trace_length = 0
_is_recording = False


def _note(allocated: bool, serial: int, device: int, address: int, size: int, stream: int) -> None:
    caller = sys._getframe().f_back
    frames: list[dict[str, object]] = [
        {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
        for frame, line in (traceback.walk_stack(caller) if caller else ())
    ]
    if allocated:
        _frames[serial] = frames
    else:
        _frames.pop(serial, None)
    trace = _traces[device]
    entry = {
        "addr": address,
        "size": size,
        "stream": stream,
        "time_us": time.time_ns() // 1000,
        "frames": frames,
    }
    for action in ("alloc",) if allocated else ("free_requested", "free_completed"):
        trace.append({"action": action, **entry})
    while len(trace) > _trace_length:
        trace.popleft()


def _record(
    enabled: str | None, context: object, stacks: object, entries: int, clear: bool, *rest: object
) -> None:
    global _trace_length, _is_recording
    _is_recording, _trace_length = enabled is not None, entries if enabled == "all" else 0
    native.set_historian(_note if _is_recording else None)
    if clear or not _is_recording:
        _traces.clear()
    if not _is_recording:
        _frames.clear()


def _record_legacy(enabled: bool, context: bool, entries: int, *rest: object) -> None:
    _record("all" if enabled else None, context, None, entries, False)


def _describe_segment(row: Any) -> dict[str, object]:
    device, start, total, stream, is_small, pool, rows = row
    blocks = [
        {
            "address": address,
            "size": size,
            "requested_size": requested,
            "state": _STATES[state],
            "frames": _frames.get(serial, []) if state else [],
        }
        for address, size, requested, state, serial in rows
    ]
    active = [block for block in blocks if block["state"] != "inactive"]
    return {
        "device": device,
        "address": start,
        "total_size": total,
        "allocated_size": sum(block["size"] for block in active if block["state"] == "active_allocated"),
        "active_size": sum(block["size"] for block in active),
        "requested_size": sum(block["requested_size"] for block in active),
        "stream": stream,
        "segment_type": "small" if is_small else "large",
        "segment_pool_id": pool,
        "is_expandable": False,
        "frames": [],
        "blocks": blocks,
    }


def _snapshot(options: tuple[int, ...] | None = None) -> dict[str, object]:
    pool = tuple(options[:2]) if options and any(options[:2]) else None
    segments = [_describe_segment(row) for row in native.segments()]
    return {
        "segments": [segment for segment in segments if pool in (None, segment["segment_pool_id"])],
        "device_traces": [list(_traces[device]) for device in range(native.device_count())],
        "allocator_settings": {},
        "external_annotations": [],
    }


def install() -> None:
    replace_bindings(
        {
            "_cuda_record_memory_history": _record,
            "_cuda_record_memory_history_legacy": _record_legacy,
            "_cuda_isHistoryEnabled": lambda: _is_recording,
            "_cuda_memorySnapshot": _snapshot,
        }
    )
