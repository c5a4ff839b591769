"""What comes of holding work back on the simulator, as plain data. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Effect = Literal["later reads", "earlier reads", "earlier leaves"]


@dataclass(frozen=True)
class Difference:
    """One element that is not what it is when the work runs in the program's order."""

    effect: Effect  # Which of the two accesses saw or left it.
    dtype: str
    sizes: tuple[int, ...]
    index: tuple[int, ...]
    found: str
    expected: str


@dataclass(frozen=True)
class Overtaking:
    """Two lines used the same memory in the opposite order to the program's. Sites are the tap's."""

    earlier: int
    later: int
    is_reuse: bool  # The memory had been freed, and allocated again.
    difference: Difference | None
