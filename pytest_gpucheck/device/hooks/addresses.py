"""Sums up the addresses that an interpreted kernel has touched as a few strided views."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_VIEWS = 64
_COMPACT_AT = 1 << 20

Addresses = NDArray[np.int64]


class View(NamedTuple):
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.


class AddressSet:
    def __init__(self) -> None:
        self._parts: list[Addresses] = []
        self._room = _COMPACT_AT

    def add(self, addresses: Addresses) -> None:
        self._parts.append(addresses)
        self._room -= addresses.size
        if self._room < 0:
            self._parts = [self.sorted()]
            self._room = max(_COMPACT_AT, self._parts[0].size)

    def sorted(self) -> Addresses:
        return np.unique(np.concatenate(self._parts))


def views(addresses: Addresses, item_size: int) -> list[View] | None:
    """For sorted, distinct addresses. None if they are too scattered to be told in a few views."""
    breaks = np.flatnonzero(np.diff(addresses) > item_size) + 1
    starts = addresses[np.r_[0, breaks]]
    lengths = (addresses[np.r_[breaks - 1, -1]] - starts) // item_size + 1
    steps = np.diff(starts)
    if len(starts) > 1 and (lengths == lengths[0]).all() and (steps == steps[0]).all():
        return [View(int(starts[0]), (len(starts), int(lengths[0])), (int(steps[0]), item_size))]
    if len(starts) > _MAX_VIEWS:
        return None
    return [View(int(start), (int(n),), (item_size,)) for start, n in zip(starts, lengths, strict=True)]
