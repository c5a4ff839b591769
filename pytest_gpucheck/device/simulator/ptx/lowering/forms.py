"""An opcode taken apart."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from pytest_gpucheck.device.simulator.ptx.interface import Flag, Rounding, Width

_TYPE = re.compile(r"[usb](4|8|16|32|64)|f32|f64|tf32|(b?f16|e4m3|e5m2)(x2)?|pred")
_ROUNDINGS = {"rz": Rounding.ZERO, "rm": Rounding.DOWN, "rp": Rounding.UP, "rna": Rounding.AWAY}
INTEGER = r"[usb](8|16|32|64)"


@dataclass(frozen=True)
class Form:
    op: str
    words: tuple[str, ...]  # Its modifiers, but for the types.
    types: tuple[str, ...]

    @classmethod
    def of(cls, opcode: str) -> Form:
        op, *rest = opcode.split(".")
        types = tuple(word for word in rest if _TYPE.fullmatch(word))
        return cls(op, tuple(word for word in rest if word not in types), types)

    def __contains__(self, word: str) -> bool:
        return word in self.words

    @property
    def type(self) -> str:
        return self.types[0]

    def one_of(self, *choices: str) -> str:
        return next((word for word in self.words if word in choices), "")

    @functools.cached_property
    def rounding(self) -> Rounding:
        return _ROUNDINGS.get(self.one_of(*_ROUNDINGS), Rounding.NEAREST)

    @property
    def rounding_flags(self) -> int:
        return Flag.ROUNDED if self.rounding else 0


@functools.cache
def bits_of(kind: str) -> int:
    if kind.endswith("x2"):
        return 2 * bits_of(kind[:-2])
    return 1 if kind == "pred" else 8 if kind[0] == "e" else int(kind.lstrip("usbft"))


@functools.cache
def width_of(kind: str) -> Width:
    return Width.PREDICATE if kind == "pred" else Width.WIDE if bits_of(kind) == 64 else Width.NARROW


def members(text: str) -> list[str]:
    """Of a vector or a list of arguments."""
    return [member for part in text.strip("{}() \t\n").split(",") if (member := part.strip())]
