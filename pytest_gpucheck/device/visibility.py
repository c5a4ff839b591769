"""CI often hides all real GPUs from a whole run. That is the case for simulating, in children too.

A test that hides them means it, even with the same value of the variable. So the value that the run came with
is marked, by a type of its own that every copy of the environment keeps.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

VISIBLE, IGNORED = "CUDA_VISIBLE_DEVICES", "GPUCHECK_IGNORED_VISIBLE_DEVICES"


class _InheritedText(str):
    def encode(self, *args: Any, **kwargs: Any) -> bytes:
        return _InheritedBytes(super().encode(*args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)


class _InheritedBytes(bytes):
    def decode(self, *args: Any, **kwargs: Any) -> str:
        return _InheritedText(super().decode(*args, **kwargs))


@functools.cache
def stand_in_for_hidden_gpus() -> None:
    """Before the program can have set the variable. Later calls do nothing."""
    if (visible := os.environ.get(VISIBLE)) is not None and not visible.strip()[:1].isalnum():
        os.environ[IGNORED] = visible
        os.environ[VISIBLE] = _InheritedText(visible)


def is_chosen(env: Mapping[Any, Any] = os.environ) -> bool:
    """Whether the variable in `env` is meant for the simulated GPUs."""
    return type(env.get(VISIBLE)) is str


def inherit() -> None:
    """In a child. Our `sitecustomize` has marked the value, as far as it can without importing us."""
    if type(vars(os.environ)["_data"].get(VISIBLE.encode(), b"")) is not bytes:
        os.environ[VISIBLE] = _InheritedText(os.environ[VISIBLE])
