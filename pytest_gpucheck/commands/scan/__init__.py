"""Scan CUDA sources for unchecked and default-stream kernel launches, and fix them."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy import suppressions
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import github, outputs, terminal
from pytest_gpucheck.reporting.text import one_line, render
from pytest_gpucheck.settings.settings import STRICT, BadSetting

if TYPE_CHECKING:
    from pytest_gpucheck.commands.scan.batch import Batch

_FOUND, _USAGE_ERROR = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="Files or folders. Default: this folder.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--fix", action="store_true", help="Make the safe fixes, and report what is left.")
    mode.add_argument("--diff", action="store_true", help="Print the fixes as a patch, and change nothing.")
    outputs.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from pytest_gpucheck.commands.scan.batch import Batch

    given = arguments.paths or ["."]
    problems = [f"there is no file or folder {path}" for path in given if not os.path.lexists(path)]
    named = [Path(os.path.abspath(path)) for path in given if os.path.lexists(path)]  # noqa: PTH100
    try:
        if not named:
            raise BadSetting("; ".join(problems))
        batch, reports = Batch(named), outputs.values_of(arguments)
        outputs.refuse_bad_paths(reports, [batch.policy.baseline_path, *batch.check.files.values()])
    except (BadSetting, BadFile) as error:
        print(f"gpucheck: {error}", file=sys.stderr)
        return _USAGE_ERROR
    results, notes = _scan(batch, arguments, problems)
    problems += outputs.write_all(results, reports, batch.root)
    is_too_lax = bool(results.unchecked) and (arguments.gpucheck_strict or batch.engine.run[STRICT])
    notes += ["--strict fails the scan, since something went unchecked"] * is_too_lax
    lines = _report(batch, results, notes, brief=arguments.diff)
    if arguments.gpucheck_annotations:
        lines += github.commands(results, batch.root)
    stream = sys.stderr if arguments.diff else sys.stdout
    encoding = stream.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=stream)
    for problem in problems:
        print(one_line(f"gpucheck: {problem}"), file=sys.stderr)
    return _USAGE_ERROR if problems else _FOUND if results.errors or is_too_lax else 0


def _scan(batch: Batch, arguments: argparse.Namespace, problems: list[str]) -> tuple[Results, list[str]]:
    from pytest_gpucheck.checks.launches.fixing import rewriting

    results, scans = batch.scan()
    fixable = [(scan, fixes) for scan, findings in scans if (fixes := scan.fixes_for(findings))]
    count = sum(bool(finding.details["fixable"]) for finding in results.findings)
    notes = []
    for scan, fixes in fixable if arguments.fix or arguments.diff else ():
        name = batch.engine.run.sources.relative(scan.file.path)
        if arguments.diff:
            sys.stdout.buffer.write(rewriting.diff(scan.file, scan.fixed(fixes), name))
            sys.stdout.flush()
            continue
        try:
            rewriting.write(scan.file, scan.fixed(fixes))
            notes.append(f"fixed {counted(len(fixes), 'finding')} in {name}")
        except OSError as error:
            problems.append(f"{name} was not fixed: {error.strerror or error}")
    if notes:
        results = batch.scan()[0]
        notes.append(
            "A new check raises on an empty grid, which went unnoticed before: test with empty inputs."
        )
    elif count and not arguments.fix:
        notes.append(f"--fix would fix {count} of {counted(len(results.findings), 'finding')}")
    return results, notes


def _report(batch: Batch, results: Results, notes: list[str], brief: bool) -> list[str]:
    """`brief` leaves out the findings that a patch has just shown."""
    shown = [finding for finding in results.findings if not (brief and finding.details["fixable"])]
    lines, explained = [], set()
    for finding in shown:
        shortened = replace(finding, why="", help="") if finding.why in explained else finding
        lines.append(("" if finding.fails else "warning: ") + render(shortened) + "\n")
        explained.add(finding.why)
    rest = [f"not checked: {entry.reason}" for entry in results.unchecked]
    names = map(batch.engine.run.sources.relative, batch.check.files.values())
    results.note_unused(suppressions.comments_in(batch.root, names))
    rest += [
        f"{unused.name}: {terminal.misspelling(unused, results) or 'unused'}" for unused in results.unused
    ]
    rest += [
        *notes,
        *"\n".join(batch.engine.phrases(results.counts)).split("\n"),
        terminal.totals(results, "file"),
    ]
    return lines + list(map(one_line, rest))
