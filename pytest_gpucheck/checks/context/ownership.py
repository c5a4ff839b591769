"""The quick answers to who owns a block of memory. They may leave blocks out: holders.py is thorough."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch

from pytest_gpucheck.checks.context import extension
from pytest_gpucheck.checks.context.roles import HELD_IN_CPP, Role, role_of

_MOST_OBJECTS = 20_000  # A fixture may hold a whole data set.


class _Way(enum.IntEnum):
    """As in reach.cpp."""

    STOP = 0
    REFERENTS = 1
    TENSOR = 2
    REFERENTS_AND_HIDDEN = 3
    CLOSURE = 4


_WAYS = {
    Role.COLLECTION: _Way.REFERENTS,
    Role.CONTAINER: _Way.REFERENTS,
    Role.TENSOR: _Way.TENSOR,
    Role.NODE: _Way.REFERENTS_AND_HIDDEN,
    Role.SCRIPT: _Way.REFERENTS_AND_HIDDEN,
    Role.FUNCTION: _Way.CLOSURE,
}


@functools.lru_cache(maxsize=1024)
def _way_of(kind: type) -> _Way:
    return _WAYS.get(role_of(kind), _Way.STOP)


def _hidden_by(value: Any) -> list[Any]:
    kind: type = type(value)
    return HELD_IN_CPP[role_of(kind)](value)


def _addresses(roots: list[Any], alone: bool) -> set[int]:
    with torch._C.DisableTorchFunction():
        found: set[int] = extension.load("reach").addresses(roots, _way_of, _hidden_by, _MOST_OBJECTS, alone)
    return found


def reached_from(values: list[Any]) -> set[int]:
    return _addresses(values, alone=False)


def only_held_by(values: list[Any]) -> set[int]:
    """The addresses that will be freed once this list, and one more reference to each value, have gone."""
    return _addresses(values, alone=True)
