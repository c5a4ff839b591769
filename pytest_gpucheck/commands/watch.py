"""Check a watchpoint on dumped tensors, with no rerun."""

from __future__ import annotations

import argparse
import sys
from itertools import chain

from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.reporting.text import one_line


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
    except (BadDump, BadWatchpoint, OSError) as error:
        print(*map(one_line, f"gpucheck watch: {error}".split("\n")), sep="\n", file=sys.stderr)
        return 2
    by_test: dict[str, list[str]] = {}
    for hit in hits:
        by_test.setdefault(hit.test, [hit.test]).append(f"  {hit}")
    for line in chain(*by_test.values(), (f"not checked: {problem}" for problem in dump.problems)):
        print(one_line(line))
    unjudged = sum(bool(hit.error_code) for hit in hits)
    totals = [f"{counted(len(hits) - unjudged, 'hit')} in {counted(watchpoint.readings, 'tensor')}"]
    if unjudged:
        totals.append(f"{unjudged} could not be judged")
    if dump.problems:
        totals.append(f"{counted(len(dump.problems), 'file')} not checked")
    print(", ".join(totals))
    return 1 if hits or dump.problems or not watchpoint.readings else 0
