"""The check, which hands the scanner's results to whatever runs it. Imports no pytest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Run, Test, describe_fault
from pytest_gpucheck.api.findings import Count, Result, Unchecked
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.checks.launches.options import CHECK_NAMES
from pytest_gpucheck.checks.launches.reading import folders
from pytest_gpucheck.checks.launches.rules import DEFAULT_STREAM, NAME, UNCHECKED

if TYPE_CHECKING:
    from pytest_gpucheck.checks.launches.scanner import FileScan, Scanner

_FILES_NAMED = 20


def nodeid_of(name: str) -> str:
    return f"{name}::{NAME}"


def _listed(names: list[str]) -> str:
    more = len(names) - _FILES_NAMED
    return ", ".join(names[:_FILES_NAMED]) + f" and {more} more" * (more > 0)


class Launches(Check):
    name = NAME
    rules = (UNCHECKED, DEFAULT_STREAM)

    def __init__(self, run: Run, selected: bool) -> None:
        super().__init__(run, selected)
        self.named: list[Path] = []  # The files and folders that were asked for.
        self.skipped_folders: list[str] = list(folders.SKIPPED)
        self.files: dict[str, Path] = {}  # To scan, by node id.
        self.last_scan: FileScan | None = None
        self.hint = ""
        self._scanner: Scanner | None = None

    @property
    def scanner(self) -> Scanner:
        if not self._scanner:
            from pytest_gpucheck.checks.launches.scanner import Scanner

            paths = folders.project_files(self.run.root, self.named, self.skipped_folders)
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

    def summarize(self, counts: Mapping[str, int]) -> str:
        files, launches = counts.get("files", 0), counts.get("launches", 0)
        lines = [f"{counted(files, 'CUDA file')} scanned, with {launches} launch{'es' * (launches != 1)}"]
        if self.named and files and (headers := self._names(self._other_launching_files())):
            lines.append(f"  not scanned unless named, though they launch kernels: {_listed(headers)}")
        return "\n".join(filter(None, [*lines, self.hint]))

    def _other_launching_files(self) -> list[Path]:
        return [path for path in self.scanner.project.other_files_with_launches() if path not in self.named]

    def _names(self, paths: Iterable[Path]) -> list[str]:
        return [self.run.sources.relative(path) for path in paths]
