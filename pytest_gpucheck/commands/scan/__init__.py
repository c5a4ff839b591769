"""Scan CUDA sources for unchecked and default-stream kernel launches, and fix them."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import github, json_report, outputs, terminal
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
    from pytest_gpucheck.commands.scan.batch import batches, seen_from

    given = arguments.paths or ["."]
    problems = [f"there is no file or folder {path}" for path in given if not os.path.lexists(path)]
    named = [Path(os.path.abspath(path)) for path in given if os.path.lexists(path)]  # noqa: PTH100
    if not named:
        raise BadSetting("; ".join(problems))
    projects, reports = batches(named), outputs.values_of(arguments)
    read = (path for batch in projects for path in (batch.policy.baseline_path, *batch.check.files.values()))
    outputs.refuse_bad_paths(reports, read)
    outputs.remove_earlier(reports)
    top = Path(os.path.commonpath([batch.root for batch in projects]))
    parts, notes, is_too_lax = [], [], False
    for batch in projects:
        results, own_notes = _scan(batch, top, arguments, problems)
        parts.append(seen_from(top, batch.root, results))
        notes += own_notes
        is_strict = arguments.gpucheck_strict or batch.engine.run[STRICT]
        is_too_lax |= is_strict and bool(results.unchecked or not results.ran)
    results = json_report.merge(parts)
    problems += outputs.write_all(results, reports, top)
    if is_too_lax:
        cause = "something went unchecked" if results.unchecked else "it found no CUDA file"
        notes.append(f"--strict fails the scan, since {cause}")
    notes += "\n".join(projects[0].engine.phrases(results.counts)).split("\n")
    lines = _report(results, notes, brief=arguments.diff)
    if arguments.gpucheck_annotations:
        lines += github.commands(results, top)
    print(*lines, sep="\n", file=sys.stderr if arguments.diff else sys.stdout)
    for problem in problems:
        print(one_line(f"gpucheck: {problem}"), file=sys.stderr)
    return _USAGE_ERROR if problems else _FOUND if results.errors or is_too_lax else 0


def _scan(
    batch: Batch, top: Path, arguments: argparse.Namespace, problems: list[str]
) -> tuple[Results, list[str]]:
    from pytest_gpucheck.checks.launches.fixing import rewriting

    results, scans = batch.scan()
    fixable = [(scan, fixes) for scan, findings in scans if (fixes := scan.fixes_for(findings))]
    count = sum(len(fixes) for _, fixes in fixable)
    notes = []
    for scan, fixes in fixable if arguments.fix or arguments.diff else ():
        name = Sources(top).relative(scan.file.path)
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


def _report(results: Results, notes: list[str], brief: bool) -> list[str]:
    """`brief` leaves out the findings that a patch has just shown."""
    shown = [finding for finding in results.findings if not (brief and finding.details["fixable"])]
    lines, explained = [], set()
    for finding in shown:
        shortened = replace(finding, why="", help="") if finding.why in explained else finding
        lines.append(("" if finding.fails else "warning: ") + render(shortened) + "\n")
        explained.add(finding.why)
    for reason, names in results.tests_by_reason().items():
        lines.append(one_line(f"not checked: {reason}"))
        lines += [one_line(f"  {name}") for name in names if "::" not in name]  # Or the reason names it.
    unused = [f"{one.name}: {terminal.misspelling(one, results) or 'unused'}" for one in results.unused]
    return lines + list(map(one_line, [*unused, *notes, terminal.totals(results, "file")]))
