"""The ini keys of the launches check."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from pytest_gpucheck.settings.settings import Setting


def _uncommented(lines: Iterable[str]) -> list[str]:
    return [re.split(r"(?:^|\s)#", line)[0] for line in lines]


def _paths(lines: Iterable[str]) -> list[str]:
    paths: list[str] = []
    for line in _uncommented(lines):
        words = shlex.shlex(line.replace("\\", "/"), posix=True)
        words.whitespace, words.whitespace_split, words.commenters = " \t,", True, ""
        paths += words
    return paths


def _check_names(lines: Iterable[str]) -> list[str]:
    names = re.sub(r"\([^()]*\)|[,;]", " ", " ".join(_uncommented(lines))).split()
    for name in names:
        if not re.fullmatch(r"(?:\w*::)*[A-Za-z_]\w*", name):
            raise ValueError(f"'{name}' is not the name of a C++ macro or function.")
    return [name.rpartition("::")[2] for name in names]


CUDA_PATHS: Setting[list[str]] = Setting(
    "gpucheck_cuda_paths",
    "Further folders whose .cu and .cuh files are scanned, and further files of any kind.",
    [],
    "linelist",
    clean=_paths,
)
CHECK_NAMES: Setting[list[str]] = Setting(
    "gpucheck_launch_checks",
    "Further macros and functions that check a kernel launch.",
    [],
    "linelist",
    clean=_check_names,
)
SETTINGS = (CUDA_PATHS, CHECK_NAMES)
