"""Scans files outside pytest, under the project's settings, and with the results that pytest would give."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.check import Run, Test
from pytest_gpucheck.api.findings import Finding, Result
from pytest_gpucheck.checks.launches.check import Launches, nodeid_of
from pytest_gpucheck.checks.launches.options import SETTINGS
from pytest_gpucheck.checks.launches.reading import folders
from pytest_gpucheck.checks.launches.rules import NAME
from pytest_gpucheck.checks.launches.scanner import FileScan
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


class Batch:
    def __init__(self, named: Sequence[Path]) -> None:
        """`named` are absolute. Raises BadSetting or BadFile."""
        common = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in named]))
        known: list[Setting[Any]] = [*SETTINGS, *options.SETTINGS, STRICT, _SKIPPED_FOLDERS]
        fallback = Path.cwd() if common.is_relative_to(Path.cwd()) else common
        self.root, values, written = read_project(common, known, fallback)
        self.engine = Engine(Run(self.root, {**values, ENABLED.key: True, CHECKS.key: [NAME]}))
        self.engine.add([Launches])
        self.policy = self.engine.policy()
        self.policy.read_baseline()
        rules = [entry.partition("=")[0] for entry in self.engine.run[options.SEVERITY]]
        rules += [rule for suppression in self.policy.ignored for rule in suppression.rules]
        _refuse_misspellings("rule", rules, self.engine.rules)
        _refuse_misspellings("setting", written, [setting.key for setting in known])
        self.check = check = self.engine.get(Launches)
        check.named, check.skipped_folders = list(named), self.engine.run[_SKIPPED_FOLDERS]
        files = folders.files_to_scan(named, check.skipped_folders)
        # A file that is also reached through a link must be fixed only once.
        unique = {
            os.path.realpath(path): path for path in sorted(files, key=lambda path: not path.is_symlink())
        }
        check.files = {
            nodeid_of(self.engine.run.sources.relative(path)): path for path in sorted(unique.values())
        }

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
        total = Results.of("no device", self.check.files, everything)
        total.rules = self.engine.rules
        return total, scans
