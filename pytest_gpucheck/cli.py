"""The `gpucheck` command."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from pytest_gpucheck import commands


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpucheck", description="Finds GPU bugs in PyTorch code.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    # Every command is imported for its help, so each imports its libraries only when it runs.
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(main=command.main)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.main(arguments))
    except BrokenPipeError:  # As with `| head`. The interpreter would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
