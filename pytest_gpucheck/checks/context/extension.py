"""Builds and loads the context check's native modules."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Literal

from pytest_gpucheck.device.build import build


@functools.cache
def load(name: Literal["listen", "reach"]) -> ModuleType:
    """Raises CannotStart."""
    library = build("listener", Path(__file__).with_name("native"))
    spec = importlib.util.spec_from_file_location(f"gpucheck_{name}", library)
    assert spec is not None
    return importlib.util.module_from_spec(spec)
