"""Merge the JSON reports of CI shards, and write any report from them."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.policy import baseline
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import github, json_report, outputs, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reports", nargs="+", type=Path, metavar="REPORT", help="A file from --gpucheck-json."
    )
    outputs.add_arguments(parser)
    parser.add_argument(
        "--update-baseline", type=Path, metavar="PATH", help="Record the findings in this file."
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="Shorten no list.")


def main(arguments: argparse.Namespace) -> int:
    files, root = outputs.values_of(arguments), Path.cwd()
    paths = list({os.path.realpath(path): path for path in arguments.reports}.values())
    updated: Path | None = arguments.update_baseline
    outputs.refuse_bad_paths(files, filter(None, [*paths, updated]), merging=True)
    outputs.remove_earlier(files, unfinished=False)
    results = json_report.merge(list(map(json_report.read, paths)))
    results.is_merged = True
    notes = _phrases(results)
    if updated:
        try:
            notes.append(baseline.update_file(updated, [*results.findings, *results.silenced], results.fixed))
        except OSError as error:
            raise BadFile(f"the baseline {updated} was not updated: {error}") from None
    problems = outputs.write_all(results, files, root)
    if arguments.gpucheck_strict and results.unchecked:
        problems.append("--strict fails the run, since something went unchecked")
    for text, _ in terminal.summary(results, notes, problems, arguments.verbose):
        print(text)
    if arguments.gpucheck_annotations:
        github.print_commands(results, root)
    standing = [error for error in results.errors if error.enforced or not updated]
    return int(bool(problems) or any(error.nodeid not in results.xfailed for error in standing))


def _phrases(results: Results) -> list[str]:
    from pytest_gpucheck.api.check import Run
    from pytest_gpucheck.engine import registry
    from pytest_gpucheck.engine.engine import Engine

    engine = Engine(Run(Path.cwd()))
    engine.add(registry.check_classes())
    return engine.phrases(results.counts)
