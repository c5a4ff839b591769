"""Scans files outside pytest, under the project's settings, and with the results that pytest would give."""

from __future__ import annotations

import difflib
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.check import Run, Test
from pytest_gpucheck.api.findings import Evidence, Finding, Location, Result
from pytest_gpucheck.checks.launches.check import Launches, nodeid_of
from pytest_gpucheck.checks.launches.options import CUDA_PATHS, SETTINGS
from pytest_gpucheck.checks.launches.reading import folders
from pytest_gpucheck.checks.launches.rules import NAME
from pytest_gpucheck.checks.launches.scanner import FileScan
from pytest_gpucheck.checks.launches.selection import Selection
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.policy import options, policy, suppressions
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.settings.settings import CHECKS, ENABLED, STRICT, BadSetting, Setting, read_project

_SKIPPED_FOLDERS: Setting[list[str]] = Setting("norecursedirs", "", list(folders.SKIPPED), "args")


def _refuse_misspellings(kind: str, written: Iterable[str], ours: Collection[str]) -> None:
    """Any other unknown name may be another check's, and those cannot be loaded without pytest."""
    for name in written:
        if name not in ours and (close := difflib.get_close_matches(name, ours, n=1, cutoff=0.9)):
            raise BadSetting(f"unknown {kind} '{name}'. Did you mean '{close[0]}'?")


def batches(named: Sequence[Path]) -> list[Batch]:
    """One for each project, so that a file's verdict does not depend on which others are named with it."""
    by_folder: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in named:
        by_folder[path if path.is_dir() else path.parent].append(path)
    common = Path(os.path.commonpath(list(by_folder)))
    fallback = Path.cwd() if common.is_relative_to(Path.cwd()) else common
    by_root: defaultdict[Path, list[Path]] = defaultdict(list)
    for folder, paths in by_folder.items():
        by_root[read_project(folder, (), fallback)[0]] += paths
    return [Batch(root, paths) for root, paths in sorted(by_root.items())]


class Batch:
    def __init__(self, root: Path, named: Sequence[Path]) -> None:
        """`named` are absolute. Raises BadSetting or BadFile."""
        known: list[Setting[Any]] = [*SETTINGS, *options.SETTINGS, STRICT, _SKIPPED_FOLDERS]
        self.root, (_, values, written) = root, read_project(root, known, root)
        self.engine = Engine(Run(self.root, {**values, ENABLED.key: True, CHECKS.key: [NAME]}))
        self.engine.add([Launches])
        self.policy = self.engine.policy()
        self.policy.read_baseline()
        rules = [entry.partition("=")[0] for entry in self.engine.run[options.SEVERITY]]
        rules += [rule for suppression in self.policy.ignored for rule in suppression.rules]
        _refuse_misspellings("rule", rules, self.engine.rules)
        _refuse_misspellings("setting", written, [setting.key for setting in known])
        self.check = check = self.engine.get(Launches)
        configured = folders.configured_paths(root, self.engine.run[CUDA_PATHS])
        check.selection = Selection(root, named, configured, self.engine.run[_SKIPPED_FOLDERS])
        files = [*check.selection.below_named, *check.selection.further]
        # A file that is also reached through a link must be fixed only once.
        unique = {
            os.path.realpath(path): path for path in sorted(files, key=lambda path: not path.is_symlink())
        }
        check.files = {nodeid_of(path, root): path for path in sorted(unique.values())}

    def scan(self) -> tuple[Results, list[tuple[FileScan, list[Finding]]]]:
        """The totals, and each file's scan with the findings that nothing silences."""
        self.check.forget_files()
        suppressions.forget_comments()
        everything: list[Result] = []
        scans = []
        for test in map(Test, self.check.files):
            self.engine.begin_test(test)
            results = policy.Judge(self.policy).apply(self.engine.after_phase(test, "call"))
            everything += results
            if scan := self.check.last_scan:
                scans.append(
                    (scan, [one for one in results if isinstance(one, Finding) and not one.silenced])
                )
        total = Results.of("no device", self.check.files, [*everything, *self.engine.finish([], False)])
        total.rules = self.engine.rules
        names = map(self.engine.run.sources.relative, self.check.files.values())
        total.note_unused(suppressions.comments_in(self.root, names))
        return total, scans


def seen_from(top: Path, root: Path, results: Results) -> Results:
    """With paths that start at `top`, a folder above the project's root."""
    prefix = "" if top == root else root.relative_to(top).as_posix()

    def name(path: str) -> str:
        return posixpath.join(prefix, path)

    def place(location: Location) -> Location:
        return replace(location, path=name(location.path))

    def moved(finding: Finding) -> Finding:
        return replace(
            finding,
            nodeid=name(finding.nodeid),
            location=place(finding.location),
            message=finding.message.replace(str(finding.location), str(place(finding.location)), 1),
            evidence=tuple(Evidence(part.title, tuple(map(place, part.stack))) for part in finding.evidence),
        )

    return replace(
        results,
        findings=list(map(moved, results.findings)),
        silenced=list(map(moved, results.silenced)),
        unchecked=[replace(entry, nodeid=name(entry.nodeid)) for entry in results.unchecked],
        ran=set(map(name, results.ran)),
    )
