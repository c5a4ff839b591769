"""The quick answers to who owns a block of memory. They may leave blocks out: holders.py is thorough."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pytest_gpucheck.checks.context import extension
from pytest_gpucheck.checks.context.extension import Way
from pytest_gpucheck.checks.context.roles import HELD_IN_CPP, Role, role_of

_MOST_OBJECTS = 20_000  # A fixture may hold a whole data set.


_WAYS = {
    Role.COLLECTION: Way.REFERENTS,
    Role.CONTAINER: Way.REFERENTS,
    Role.TENSOR: Way.TENSOR,
    Role.NODE: Way.REFERENTS_AND_HIDDEN,
    Role.SCRIPT: Way.REFERENTS_AND_HIDDEN,
    Role.FUNCTION: Way.CLOSURE,
}


@functools.lru_cache(maxsize=1024)
def _way_of(kind: type) -> Way:
    return _WAYS.get(role_of(kind), Way.STOP)


def _hidden_by(value: Any) -> list[Any]:
    kind: type = type(value)
    return HELD_IN_CPP[role_of(kind)](value)


def _addresses(roots: list[Any], alone: bool) -> set[int]:
    with torch._C.DisableTorchFunction():
        found: set[int] = extension.load("walker").addresses(roots, _way_of, _hidden_by, _MOST_OBJECTS, alone)
    return found


def reached_from(values: list[Any]) -> set[int]:
    return _addresses(values, alone=False)


def only_held_by(values: list[Any]) -> set[int]:
    """The addresses that will be freed once this list, and one more reference to each value, have gone."""
    return _addresses(values, alone=True)
