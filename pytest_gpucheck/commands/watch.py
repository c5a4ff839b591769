"""Check a watchpoint on dumped tensors, with no rerun."""

from __future__ import annotations

import argparse
import sys

from pytest_gpucheck.api.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a dump from --gpucheck-dump, or from MindSpore")
    parser.add_argument("target", metavar="TARGET", help="such as 'grad:encoder.*.weight'")
    parser.add_argument("condition", metavar="CONDITION", help="a name such as too_small, or its number")
    parser.add_argument("parameters", metavar="NAME=VALUE", nargs="*", help="such as abs_mean_lt=1e-9")
    parser.add_argument("--iteration", metavar="N", type=int, help="only this iteration")
    parser.add_argument(
        "--test", metavar="TEXT", default="", help="only tests or networks with this in their name"
    )
    parser.epilog = (
        "Exits with 1 if there is a hit or something could not be checked, and 2 on a usage error."
    )


def main(arguments: argparse.Namespace) -> int:
    from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint
    from pytest_gpucheck.checks.numerics.watch.dump import Dump
    from pytest_gpucheck.checks.numerics.watch.layout import BadDump
    from pytest_gpucheck.checks.numerics.watch.watchpoint import Watchpoint

    try:
        dump = Dump(arguments.folder, test=arguments.test)
        watchpoint = dump._add(
            Watchpoint.parse([arguments.target, arguments.condition, *arguments.parameters])
        )
        hits = dump.check(arguments.iteration)
    except (BadDump, BadWatchpoint) as error:
        print(f"gpucheck watch: {error}", file=sys.stderr)
        return 2
    for test in dict.fromkeys(hit.test for hit in hits):
        print(test, *(f"  {hit}" for hit in hits if hit.test == test), sep="\n")
    for problem in dump.problems:
        print(f"not checked: {problem}")
    unjudged = sum(bool(hit.error_code) for hit in hits)
    totals = [f"{counted(len(hits) - unjudged, 'hit')} in {counted(watchpoint.readings, 'tensor')}"]
    if unjudged:
        totals.append(f"{unjudged} could not be judged")
    if dump.problems:
        totals.append(f"{counted(len(dump.problems), 'file')} not checked")
    print(", ".join(totals))
    return 1 if hits or dump.problems or not watchpoint.readings else 0
