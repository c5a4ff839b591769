"""Builds and loads the context check's native modules."""

from __future__ import annotations

import functools
from pathlib import Path
from types import ModuleType
from typing import Literal

from pytest_gpucheck.instrument.build import build, load_module


@functools.cache
def load(name: Literal["listen", "reach"]) -> ModuleType:
    """Raises CannotStart."""
    return load_module(f"gpucheck_{name}", build("listener", Path(__file__).with_name("native")))
