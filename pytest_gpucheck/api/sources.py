"""Tells the user's code from libraries, and turns a position in it into a `Location`."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import FrameType
from typing import Literal

from pytest_gpucheck.api.findings import Location

Origin = Literal["user", "library", "plugin", "runner"]

_PACKAGES: dict[str, Origin] = {
    "pytest_gpucheck": "plugin",
    "torch": "library",
    "numpy": "library",
    "triton": "library",
    "typing_extensions": "library",  # Its wrapper stands around torch's deprecated functions.
    "_pytest": "runner",
    "pytest": "runner",
    "pluggy": "runner",
}


@functools.cache
def origin_prefixes() -> tuple[tuple[str, Origin], ...]:
    """The first prefix that a file name starts with gives its origin; with none, it is the user's."""
    prefixes: list[tuple[str, Origin]] = []
    for package, origin in _PACKAGES.items():
        spec = importlib.util.find_spec(package)  # Imports nothing.
        folders = spec.submodule_search_locations if spec else None
        prefixes += [(folder + os.sep, origin) for folder in folders or ()]
        if spec and spec.origin and not folders:
            prefixes.append((spec.origin, origin))
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    prefixes.append((str(inductor or Path(tempfile.gettempdir(), "torchinductor_")), "library"))
    standard = sysconfig.get_path("stdlib") + os.sep
    prefixes += [(f"{standard}{folder}{os.sep}", "user") for folder in ("site-packages", "dist-packages")]
    # Names in angle brackets are frozen modules and generated code, such as FX graphs.
    return (*prefixes, (standard, "library"), ("<", "library"))


@functools.lru_cache(maxsize=4096)
def origin_of(filename: str) -> Origin:
    return next((origin for prefix, origin in origin_prefixes() if filename.startswith(prefix)), "user")


class Sources:
    """Locations relative to one root directory."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def relative(self, filename: str | Path) -> str:
        path = self.root / filename
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def locate(self, filename: str | Path, line: int, function: str = "") -> Location:
        source = linecache.getline(str(self.root / filename), line).strip()
        # After a graph break, Dynamo names the rest of a function by a line number.
        function = re.sub(r"^(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$", r"\1", function)
        return Location(self.relative(filename), line, function, source)

    def user_stack(self, frame: FrameType | None = None, limit: int = 6) -> tuple[Location, ...]:
        """The user's frames of the running code (or from `frame` outwards), innermost first."""
        stack: list[Location] = []
        frame = frame or sys._getframe()
        while frame and len(stack) < limit:
            origin = origin_of(frame.f_code.co_filename)
            if origin == "runner" and stack:
                break
            if origin == "user":
                stack.append(self.locate(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        return tuple(stack)
