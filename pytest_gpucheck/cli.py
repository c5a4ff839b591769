"""The `gpucheck` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from pytest_gpucheck import commands
from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.reporting.text import one_line
from pytest_gpucheck.settings.settings import BadSetting

_USAGE_ERROR = 2


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata  # Slow to import, and other commands do without.

        print(f"gpucheck {metadata.version('pytest-gpucheck')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpucheck", description="Finds GPU bugs in PyTorch code.")
    parser.add_argument("--version", action=_Version, nargs=0, help="Print the version.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    # Every command is imported for its help, so each imports its libraries only when it runs.
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(main=command.main)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot encode must not stop us.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.main(arguments))
    except (BadSetting, BadFile, CannotStart) as error:
        print(*map(one_line, f"gpucheck: {error}".split("\n")), sep="\n", file=sys.stderr)
        return _USAGE_ERROR
    except BrokenPipeError:  # As with `| head`. The interpreter would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
