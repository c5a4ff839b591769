"""Lets the user say what a raw kernel touches. Imports no torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

listener: Callable[[str, list[Tensor], list[Tensor]], object] | None = None  # Set while races are checked.


def declare_access(
    *,
    reads: Tensor | Iterable[Tensor] = (),
    writes: Tensor | Iterable[Tensor] = (),
    name: str = "a raw kernel",
) -> None:
    """Call it next to a launch that bypasses torch's dispatcher, while the launch's stream is current.

    If no check watches the device, it only validates its arguments.
    """
    read, written = _tensors("reads", reads), _tensors("writes", writes)
    if listener and (read or written) and not sys.modules["torch"].compiler.is_compiling():
        listener(name, read, written)


def _tensors(parameter: str, given: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, tensor_type) else [given]
    for value in listed:
        if not isinstance(value, tensor_type):
            raise TypeError(f"declare_access: {parameter} takes tensors, not {type(value).__name__}")
    return listed  # type: ignore[return-value]
