"""The shadow of undefined bytes (native/shadow.h). Code that writes device memory by address says so."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p

import torch

from pytest_gpucheck.device.simulator.library import c_function
from pytest_gpucheck.device.undefined import Birth, UndefinedUse, Use


class _Report(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("use", "site", "birth", "born_at", "computed_at", "line", "count")),
        *((name, c_char_p) for name in ("operator", "computed_by", "file")),
    )


start = c_function("shadow_start", None, c_void_p, c_void_p)
stop = c_function("shadow_stop", None)
has_any = c_function("shadow_any", c_bool)
read_downloads = c_function("shadow_read_downloads", None, c_int)
_define_tensor = c_function("shadow_define_tensor", None, c_void_p)
_define_storage = c_function("shadow_define_storage", None, c_void_p)
_count = c_function("shadow_count", c_size_t, c_void_p)
_report_parameter = c_function("shadow_report_parameter", None, c_void_p, c_char_p)
_take = c_function("shadow_take", c_bool, POINTER(_Report))


def define(written: Iterable[torch.Tensor | torch.UntypedStorage]) -> None:
    for one in written if has_any() else ():
        (_define_tensor if isinstance(one, torch.Tensor) else _define_storage)(one._cdata)


def count_undefined(tensor: torch.Tensor) -> int:
    """In bytes."""
    return int(_count(tensor._cdata))


def report_parameter(tensor: torch.Tensor, optimizer: str) -> None:
    _report_parameter(tensor._cdata, optimizer.encode())


def take_uses() -> list[UndefinedUse]:
    def text(value: bytes | None) -> str:
        return (value or b"").decode(errors="replace")

    uses, next_one = [], _Report()
    while _take(next_one):
        uses.append(
            UndefinedUse(
                Use(next_one.use),
                next_one.site,
                text(next_one.operator),
                Birth(next_one.birth),
                next_one.born_at,
                text(next_one.computed_by),
                next_one.computed_at,
                text(next_one.file),
                next_one.line,
                next_one.count,
            )
        )
    return uses
