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
import traceback
from collections.abc import Iterable, Iterator
from itertools import islice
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


def outwards(frame: FrameType | None, also_stop_in: str | None = None) -> Iterator[FrameType]:
    """Up to the first of pytest's frames past the user's. Beyond lie other plugins and the starting script.

    Before any frame of the user's, it stops only in a file of pytest's that has `also_stop_in` in its name.
    """
    while frame:
        origin = origin_of(filename := frame.f_code.co_filename)
        if origin == "user":
            also_stop_in = ""
        elif origin == "runner" and also_stop_in is not None and also_stop_in in filename:
            return
        yield frame
        frame = frame.f_back


def user_frames(
    frame: FrameType | None, limit: int | None = 6, also_stop_in: str | None = None
) -> tuple[tuple[str, int, str], ...]:
    """The file, line and function of each, innermost first."""
    own = (one for one in outwards(frame, also_stop_in) if origin_of(one.f_code.co_filename) == "user")
    return tuple((one.f_code.co_filename, one.f_lineno, one.f_code.co_name) for one in islice(own, limit))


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

    def stack(self, frames: Iterable[tuple[str, int, str]]) -> tuple[Location, ...]:
        return tuple(self.locate(*frame) for frame in frames)

    def user_stack(self, frame: FrameType | None = None, limit: int = 6) -> tuple[Location, ...]:
        """The user's frames of the running code (or from `frame` outwards), innermost first."""
        return self.stack(user_frames(frame or sys._getframe(), limit))

    def raised_at(self, error: BaseException) -> tuple[Location, ...]:
        """The innermost of the user's frames in its traceback, innermost first."""
        codes = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        frames = [(code.co_filename, line, code.co_name) for code, line in reversed(codes)]
        return self.stack([frame for frame in frames if origin_of(frame[0]) == "user"][:6])
