"""Builds and loads the context check's native modules."""

from __future__ import annotations

import enum
import functools
from pathlib import Path
from types import ModuleType
from typing import Literal

from pytest_gpucheck.instrument.build import build, load_module
from pytest_gpucheck.instrument.headers import c_enum_of, header


class Way(enum.IntEnum):
    """How the native walk goes on from an object."""

    STOP = 0
    REFERENTS = 1
    TENSOR = 2
    REFERENTS_AND_HIDDEN = 3
    CLOSURE = 4


@functools.cache
def load(name: Literal["listener", "walker"]) -> ModuleType:
    """Raises CannotStart."""
    ways = {"ways.h": header("context", c_enum_of(Way))}
    return load_module(f"gpucheck_{name}", build(name, [Path(__file__).parent / "native" / name], ways))
