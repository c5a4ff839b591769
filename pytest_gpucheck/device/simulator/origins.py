"""Where tensors were made, and which ones an operator has refused (native/origins.cpp)."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_void_p

import torch

from pytest_gpucheck.device.mixing import Operand
from pytest_gpucheck.device.simulator.library import c_function
from pytest_gpucheck.device.tap.tap import Tap
from pytest_gpucheck.instrument.dynamo import never_compiled

_Refused = CFUNCTYPE(None, c_char_p, c_char_p, c_char_p, c_int, c_char_p, c_int, c_void_p, c_bool)
_follow = c_function("origins_follow", None, c_void_p, c_void_p)
_site_on_host = c_function("origins_site_on_host", c_int, c_void_p)


class _Latest:
    error = operator = ""
    operands: tuple[Operand, ...] = ()


@contextlib.contextmanager
def following(tap: Tap) -> Iterator[None]:
    def note(
        error: bytes,
        operator: bytes,
        name: bytes,
        dtype: int,
        sizes: bytes,
        device: int,
        base: int,
        is_first: bool,
    ) -> None:
        """At once, since a temporary is freed as the error unwinds."""
        kind = (tap.native.dtype_name(dtype) + sizes).decode()
        one = Operand(
            name.decode(), kind, f"cuda:{device}" if device >= 0 else "cpu", _site(tap, device, base)
        )
        _Latest.error, _Latest.operator = error.decode(errors="replace"), operator.decode()
        _Latest.operands = (one,) if is_first else (*_Latest.operands, one)

    callback = _Refused(never_compiled(note, callees=True))
    _follow(*(ctypes.cast(one, c_void_p) for one in (tap.native.current_site, callback)))
    try:
        yield
    finally:
        _follow(None, None)


def refused(error: str) -> tuple[str, list[Operand]]:
    is_same = _Latest.error and _Latest.error in error
    return (_Latest.operator, list(_Latest.operands)) if is_same else ("", [])


def operand(tap: Tap, name: str, value: object) -> Operand | None:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):  # A subclass would run code of the user's.
        return None
    assert isinstance(value, torch.Tensor)
    if (
        value.layout != torch.strided
        or value.device.type not in ("cpu", "cuda")
        or not torch._C._has_storage(value)
    ):
        return None
    storage = value.untyped_storage()
    base = storage.data_ptr() if storage.resizable() or value.is_cuda else 0
    kind = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return Operand(name, kind, str(value.device), _site(tap, value.get_device(), base))


def _site(tap: Tap, device: int, base: int | None) -> int:
    if device < 0:
        return int(_site_on_host(base))
    return next((block.site for block in tap.live_blocks() if block.address == base), 0)
