"""The user's own lines and names in a kernel's source."""

from __future__ import annotations

import linecache
import os.path
import re

from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.api.sources import Sources, origin_of
from pytest_gpucheck.device.inline_sources import as_written
from pytest_gpucheck.device.kernel_events import Cause, Hazard, SourceLine, Step
from pytest_gpucheck.device.kernel_names import qualified_name, short_name

# The headers of the toolkit, torch and the system, wherever the binary was built.
_LIBRARY_HEADER = re.compile(
    r"^/usr/include/|/(cuda(-[\d.]+)?|cuda_?toolkit[^/]*|nvidia/\w+|targets/[\w-]+-linux|torch)/include/"
    r"|/include/(cccl|cub|thrust|cuda/std|crt|cooperative_groups|c\+\+)/"
    r"|/include/(cuda_(fp\d+|bf16|pipeline\w*|awbarrier\w*)|sm_\d+_\w+|device_\w*functions|curand\w*)\.h(pp)?$"
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_INNERMOST_BRACKETS = re.compile(r"<[^<>()]*>|\([^()]*\)|\[[^\[\]]*\]")


def _users_lines(step: Step | None) -> list[SourceLine]:
    lines = (SourceLine(os.path.normpath(path), line) for path, line in (step.lines if step else ()) if line)
    own = (one for one in lines if origin_of(one.path) == "user" and not _LIBRARY_HEADER.search(one.path))
    return list(dict.fromkeys(own))


def is_nvidias_own(hazard: Hazard) -> bool:
    """CUB's and Thrust's kernels pass flags between blocks with plain accesses, and load whole tiles.

    A functor of the user's that runs inside one is still judged, and so are all bounds.
    """
    return (
        hazard.cause in (Cause.RACE, Cause.UNWRITTEN_SHARED, Cause.ABSENT_LANE)
        and not {"cub", "thrust"}.isdisjoint(qualified_name(hazard.kernel).split("::")[:-1])
        and not (_users_lines(hazard.access) or _users_lines(hazard.other))
    )


def stack(step: Step | None, kernel: str, sources: Sources) -> tuple[Location, ...]:
    """Innermost first. Only the outermost line is known to lie in the kernel itself."""
    lines = [as_written(line) for line in _users_lines(step)]
    return tuple(sources.locate(*line, short_name(kernel) * (line is lines[-1])) for line in lines)


def parameter_name(hazard: Hazard) -> str:
    """PTX only numbers a CUDA kernel's parameters, so this reads the declaration above the access."""
    if hazard.parameter is None or not (lines := _users_lines(hazard.access)):
        return ""
    path, line = lines[-1]
    text = _COMMENT.sub(" ", "".join(linecache.getlines(path)[:line])).rpartition("__global__")[2]
    declared = re.search(rf"\b{re.escape(short_name(hazard.kernel))}\s*\(([^{{;#]*)\)\s*{{", text)
    parameters, removed = declared[1] if declared else "", 1
    while removed:
        parameters, removed = _INNERMOST_BRACKETS.subn(" ", parameters)
    names = [re.search(r"[\s*&](\w+)\s*$", one.partition("=")[0].lstrip()) for one in parameters.split(",")]
    # A parameter of one word is a macro, which may stand for several.
    if hazard.parameter >= len(names) or not all(names[: hazard.parameter + 1]):
        return ""
    return name[1] if (name := names[hazard.parameter]) else ""
