"""One torch call and its tensors, as plain data."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray


class Kinds(enum.IntFlag):
    """The non-finite values in a tensor."""

    FINITE = 0
    NAN = 1
    PLUS_INF = 2
    MINUS_INF = 4
    INF = PLUS_INF | MINUS_INF

    @classmethod
    def of_number(cls, number: float) -> Kinds:
        if math.isfinite(number):
            return cls.FINITE
        return cls.NAN if math.isnan(number) else cls.PLUS_INF if number > 0 else cls.MINUS_INF


def union(parts: Iterable[Kinds]) -> Kinds:
    kinds = Kinds.FINITE
    for part in parts:
        kinds |= part
    return kinds


@dataclass(frozen=True)
class Operand:
    """Valid only during the call: `values` and `set_tag` hold the tensor."""

    name: str
    position: int  # In a list of tensors, or -1.
    dtype: str
    shape: tuple[int, ...]
    device: str
    kinds: Kinds
    tag: int  # Stands for the births that its storage carries.
    readable: bool  # Not of a layout, or on a device, that we cannot read.
    read: bool  # False for a tensor that the call only overwrites, or takes a shape from.
    uninitialised: bool
    perhaps_filled: bool  # If it is uninitialised: it was written through indices, which may have covered it.
    covers_storage: bool
    values: Callable[[], NDArray[Any] | None]  # None for a large input that the call has overwritten.
    set_tag: Callable[[int], None]

    @property
    def label(self) -> str:
        name = "input" if self.name == "self" else self.name
        return name if self.position < 0 else f"{name}[{self.position}]"

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}] on {self.device}"


@dataclass(frozen=True)
class Call:
    name: str  # Such as "aten::div_".
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    numbers: tuple[tuple[str, float], ...] = ()  # Scalar arguments, by name.

    @property
    def operation(self) -> str:
        """The name that a function, its in-place twin and its list form share."""
        name = self.name.removeprefix("aten::").removeprefix("_foreach_").removeprefix("special_")
        return name.strip("_")

    @property
    def read(self) -> list[Operand]:
        return [operand for operand in self.inputs if operand.read]

    @property
    def literals(self) -> Kinds:
        return union(Kinds.of_number(number) for _, number in self.numbers)

    @property
    def given(self) -> Kinds:
        return self.literals | union(operand.kinds for operand in self.read)

    @property
    def made(self) -> Kinds:
        return union(operand.kinds for operand in self.outputs)

    def parts(self) -> Iterator[Call]:
        """An operator over lists, as optimizers use, is one call for each position."""
        if not self.name.startswith(("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd")):
            yield self
            return
        for position in sorted({x.position for x in (*self.inputs, *self.outputs) if x.kinds or x.tag}):
            yield replace(
                self,
                inputs=tuple(x for x in self.inputs if x.position in (position, -1)),
                outputs=tuple(x for x in self.outputs if x.position == position),
            )
