"""Loads the tap's native part."""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p, c_wchar_p
from pathlib import Path

import torch

from pytest_gpucheck.api.sources import origin_prefixes
from pytest_gpucheck.device import effects, parts
from pytest_gpucheck.instrument.functions import Functions, Signatures

Callback = ctypes.CFUNCTYPE(None)
Numbers = POINTER(c_int64)

_SIGNATURES: Signatures = {
    "start": (c_bool,),
    "stop": (None,),
    "see_operators": (None,),
    "leave_out_composites": (None, c_bool),
    "has_trace": (c_bool,),
    "start_log": (None, Callback),
    "take": (c_int64, POINTER(c_void_p)),
    "take_fault": (c_char_p,),
    "hide": (None, c_int),
    "is_hidden": (c_bool,),
    "hint": (None, c_int),
    "nccl_hides_waits": (None,),
    "take_collective_stream": (c_int,),
    "next_tick": (c_int64,),
    "log": (None, c_int, c_int, c_int64),
    "touch_as_kernel": (None, c_int),
    "watch_pinned": (None, c_size_t, c_size_t),
    "touch_tensor": (None, c_int, c_int, c_int, c_void_p, c_bool),
    "touch_storage": (None, c_int, c_int, c_void_p, c_size_t),
    "touch_runs": (None, c_int, c_int, c_int, c_void_p, c_size_t, Numbers, c_int),
    "touch": (None, c_int, c_int, c_int, c_size_t, c_size_t, Numbers, c_int),
    "stream_id": (c_int, c_int, c_size_t),
    "name_stream": (None, c_int),
    "stream_count": (c_int,),
    "read_stream": (None, c_int, Numbers),
    "operator_id": (c_int, c_char_p),
    "read_operator": (c_char_p, c_int),
    "is_watched": (c_bool, c_size_t),
    "is_pinned": (c_bool, c_void_p),
    "introduce": (c_int, c_void_p),
    "dtype_name": (c_char_p, c_int),
    "read_layout": (c_int, c_int, POINTER(Numbers)),
    "layouts_need_sweep": (c_bool,),
    "sweep_layouts": (None, Numbers, c_int),
    "use_simulator": (None, c_void_p),
    "forget_replayed": (None,),
    "read_replayed": (c_int64, POINTER(c_void_p)),
    "enter_pool": (None, c_int, c_int),
    "leave_pool": (None, c_int, c_int),
    "begin_capture": (c_int64,),
    "end_capture": (None, c_int64),
    "follow_blocks": (None, Numbers, c_int),
    "take_freed_blocks": (c_int, POINTER(Numbers)),
    "forget_pinned": (None,),
    "live_blocks": (c_int, c_int64, POINTER(Numbers)),
    "add_prefix": (None, c_wchar_p, c_int),
    "current_site": (c_int,),
    "read_site": (c_int, c_int, c_int, POINTER(c_wchar_p), POINTER(c_wchar_p)),
    "enter_backward": (c_int,),
    "leave_backward": (None, c_int),
    "correct_style": (None, c_char_p, c_int),
    "correct_argument": (None, c_char_p, c_char_p, c_int, c_char_p, c_int, c_int, c_char_p),
}


class Native(Functions):
    """They keep the GIL, so that we cause no thread switch. Only `stop_log` lets go, as it may block."""

    def __init__(self, path: Path) -> None:
        super().__init__(ctypes.PyDLL(str(path)), "tap_", _SIGNATURES)
        self.stop_log = Functions(ctypes.CDLL(str(path)), "tap_", {"stop_log": (None,)}).stop_log


@functools.cache
def load() -> Native:
    native = Native(parts.tap())
    for prefix, origin in origin_prefixes():
        if Path(prefix).name == "_pytest":
            for printer in ("_io/", "assertion/util.py", "assertion/_"):
                native.add_prefix(prefix + printer, parts.ORIGINS.index("printer"))
        # Below pluggy there is only pytest, and the script that started it.
        native.add_prefix(prefix, parts.ORIGINS.index("bottom" if Path(prefix).name == "pluggy" else origin))
    for name, style in effects.STYLES.items():
        native.correct_style(name.encode(), style)
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    for name, effect in effects.effects_of(names | effects.DEFINED_LATER):
        native.correct_argument(
            *(part.encode() if isinstance(part, str) else part for part in (name, *effect))
        )
    return native
