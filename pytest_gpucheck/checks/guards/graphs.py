"""What the recorder knows about one graph when torch has finished it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

from pytest_gpucheck.checks.guards.obligation import Obligation, Stack


@dataclass(frozen=True)
class Input:
    """A tensor or a number that a graph is given, as it was traced."""

    source: str  # As torch's guards spell it.
    is_tensor: bool
    sizes: list[Any]
    strides: list[Any]
    value: Any  # Of a number.


@dataclass
class Graph:
    kind: Literal["compile", "export"]
    code: CodeType | None
    stack: Stack  # The compiled function, then its callers.
    obligation: Obligation | None = None  # None if nothing in it is dynamic, or if it is unchecked.
    unchecked: str = ""
    from_cache: bool = False  # The backend's part was loaded, so its decisions were not taken in this run.
    importer: str = ""  # The outermost of the user's files on the stack.
    inputs: Callable[[], list[Input]] = list  # Valid only while the graph is being delivered.
