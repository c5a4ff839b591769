"""The check, which hands the scanner's results to whatever runs it. Imports no pytest."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Run, Test, describe_fault
from pytest_gpucheck.api.findings import Count, Deferred, Result, Unchecked
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.checks.launches.options import CHECK_NAMES
from pytest_gpucheck.checks.launches.reading import folders
from pytest_gpucheck.checks.launches.rules import DEFAULT_STREAM, NAME, UNCHECKED
from pytest_gpucheck.checks.launches.selection import Selection

if TYPE_CHECKING:
    from pytest_gpucheck.checks.launches.reading.project import Project
    from pytest_gpucheck.checks.launches.scanner import FileScan, Scanner


def name_of(path: Path, root: Path) -> str:
    """Unlike pytest's own names, it tells files outside the root directory apart."""
    return Path(os.path.relpath(path, root)).as_posix()


def nodeid_of(path: Path, root: Path) -> str:
    return f"{name_of(path, root)}::{NAME}"


class Launches(Check):
    name = NAME
    rules = (UNCHECKED, DEFAULT_STREAM)

    def __init__(self, run: Run, selected: bool) -> None:
        super().__init__(run, selected)
        self.selection = Selection(run.root)
        self.files: dict[str, Path] = {}  # To scan, by node id.
        self.last_scan: FileScan | None = None
        self.hint = ""
        self._scanner: Scanner | None = None

    @property
    def scanner(self) -> Scanner:
        if not self._scanner:
            from pytest_gpucheck.checks.launches.scanner import Scanner

            chosen = self.selection
            paths = folders.project_files(self.run.root, [*chosen.named, *chosen.configured], chosen.skipped)
            paths += [*chosen.below_named, *chosen.further]
            self._scanner = Scanner(self.run.root, paths, self.run[CHECK_NAMES])
        return self._scanner

    def forget_files(self) -> None:
        """After one has changed."""
        self._scanner = None

    def applies_to(self, test: Test) -> bool:
        return test.nodeid in self.files

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        if phase == "call":
            try:
                self.last_scan = scan = self.scanner.scan(self.files[test.nodeid])
            except Exception as error:
                self.last_scan = None
                yield Unchecked(describe_fault(self.name, error), skips=True)
                return
            yield from scan.findings
            yield from (Unchecked(reason, skips=scan.is_refused) for reason in scan.skipped)
            yield Count("files", int(not scan.is_refused))
            yield Count("launches", scan.launches)

    def finish(self, deferred: Sequence[Deferred], interrupted: bool) -> Iterator[Result]:
        if interrupted:
            return
        for path, reason in self.selection.left_out(functools.cache(self._project)).items():
            yield Unchecked(reason, nodeid=name_of(path, self.run.root) + "/" * path.is_dir())

    def _project(self) -> Project:
        from pytest_gpucheck.checks.launches.reading.project import Project

        return self.scanner.project if self.selection.below_named or self.selection.further else Project(())

    def summarize(self, counts: Mapping[str, int]) -> str:
        files, launches = counts.get("files", 0), counts.get("launches", 0)
        lines = [f"{counted(files, 'CUDA file')} scanned, with {counted(launches, 'launch')}"]
        lines += [
            f"  {path.name}/ is too large to search for CUDA files: list it in norecursedirs if it has none"
            for path in self.selection.too_large
        ]
        return "\n".join(filter(None, [*lines, self.hint]))
