"""Which files a run scans, and which it leaves out although they launch kernels."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.cpp import CUDA_SUFFIXES, SUFFIXES
from pytest_gpucheck.checks.launches.options import CUDA_PATHS
from pytest_gpucheck.checks.launches.reading import folders

if TYPE_CHECKING:
    from pytest_gpucheck.checks.launches.reading.project import Project

    GetProject = Callable[[], Project]  # Most runs have no file to read, and so never load the reader.

ENTRIES_SEARCHED = 20_000  # In each folder outside testpaths, which may hold a data set.
_USUAL_OUTPUTS = ("build", "dist")  # pytest skips these anywhere, but csrc/dist/ holds sources.
_BESIDE_A_BUILD = {"setup.py", "pyproject.toml", "CMakeLists.txt", "Makefile"}
_INSIDE_A_BUILD = {"CMakeCache.txt", "build.ninja"}

_REMEDY = f"list it in {CUDA_PATHS.key} to scan it, or its folder's path in norecursedirs to leave it out"
_OTHER_KIND = f"it launches kernels, but is not a .cu or .cuh file: {_REMEDY}"
_SKIPPED = f"it launches kernels, but lies in a folder named build or dist: {_REMEDY}"
_OUTSIDE = f"it launches kernels, but lies outside testpaths: {_REMEDY}"


@dataclass
class Selection:
    root: Path
    named: Sequence[Path] = ()  # The files and folders that were asked for.
    configured: Sequence[Path] = ()
    skipped: Sequence[str] = folders.SKIPPED
    is_default: bool = False  # The user named no path, so all of `configured` applies.
    is_whole: bool = False  # The run stands for the whole project.
    is_ignored: Callable[[Path], bool] = lambda _: False
    too_large: list[Path] = field(default_factory=list)  # Folders that were not searched to their end.

    @cached_property
    def below_named(self) -> list[Path]:
        return folders.files_to_scan(self.named, self.skipped)

    @cached_property
    def listed(self) -> list[Path]:
        return folders.files_to_scan(self.configured, self.skipped)

    @cached_property
    def further(self) -> list[Path]:
        """The configured files that this run adds to `below_named`."""
        found, named = set(self.below_named), set(self.named)
        wanted = (path for path in self.listed if self.is_default or not named.isdisjoint(path.parents))
        return [path for path in wanted if path not in found and not self.is_ignored(path)]

    @cached_property
    def _accounted_for(self) -> set[str]:
        return set(map(os.path.realpath, [*self.below_named, *self.listed]))

    def left_out(self, project: GetProject) -> dict[Path, str]:
        """Each with the reason. `project` need hold the sources only if any file is scanned."""
        tops = [
            path for path in (*self.named, *(self.configured if self.is_default else ())) if path.is_dir()
        ]
        reasons: dict[Path, str] = {}
        for folder, subfolders, names in (entry for top in tops for entry in self._walk(top)):
            for path in self._launching(project, folder, names, SUFFIXES):
                reasons[path] = _SKIPPED if path.name.endswith(CUDA_SUFFIXES) else _OTHER_KIND
            closed = (path for name in subfolders if not os.access(path := Path(folder, name), os.R_OK))
            reasons.update(dict.fromkeys(closed, "the folder cannot be read"))
        included = {
            header.path
            for path in (*self.below_named, *self.further)
            if not self.is_ignored(path)
            for header in project().view(project().file(path))
        }
        if included:  # Otherwise the project need not be loaded.
            included &= set(project().paths)
        for path in sorted(included):
            if not path.name.endswith(CUDA_SUFFIXES) and self._is_missed(project, path):
                reasons[path] = _OTHER_KIND
        if self.is_whole:
            reasons |= dict.fromkeys(self._outside(project, set(tops)), _OUTSIDE)
        return reasons

    def _outside(self, project: GetProject, searched: set[Path]) -> Iterator[Path]:
        """Of each folder in the root directory, the first subfolder with launches."""
        suffixes = (*CUDA_SUFFIXES, ".hip")
        _, tops, names = next(self._walk(self.root), ("", [], []))
        yield from () if self.root in searched else self._launching(project, str(self.root), names, suffixes)
        for top in [self.root / name for name in tops if self.root not in searched]:
            entries = 0
            for folder, subfolders, names in self._walk(top):
                if Path(folder) in searched or "pyvenv.cfg" in names or "conda-meta" in subfolders:
                    subfolders.clear()
                elif any(self._launching(project, folder, names, suffixes)):
                    yield Path(folder)
                    break
                elif (entries := entries + len(names) + 1) > ENTRIES_SEARCHED:
                    self.too_large.append(top)
                    break

    def _walk(self, top: Path) -> Iterator[tuple[str, list[str], list[str]]]:
        """Also into the folders that only share their name with a build's output."""
        lenient = [pattern for pattern in self.skipped if pattern not in _USUAL_OUTPUTS]
        for folder, subfolders, names in folders.walk(top, lenient):
            if "build" in subfolders and (folder == str(self.root) or not _BESIDE_A_BUILD.isdisjoint(names)):
                subfolders.remove("build")
            if os.path.basename(folder) in _USUAL_OUTPUTS and not _INSIDE_A_BUILD.isdisjoint(names):  # noqa: PTH119
                subfolders.clear()
            else:
                yield folder, subfolders, names

    def _launching(
        self, project: GetProject, folder: str, names: list[str], suffixes: tuple[str, ...]
    ) -> Iterator[Path]:
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(suffixes))
        return (path for path in paths if self._is_missed(project, path))

    def _is_missed(self, project: GetProject, path: Path) -> bool:
        if os.path.realpath(path) in self._accounted_for or self.is_ignored(path):
            return False
        return project().file(path).has_launch()
