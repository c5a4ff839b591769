"""Compile the native parts now, for an image or a CI cache, and not at their first use."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fresh", action="store_true", help="Compile again what is already in the cache.")


def main(arguments: argparse.Namespace) -> int:
    from pytest_gpucheck.api.check import CannotStart, Run
    from pytest_gpucheck.device import parts
    from pytest_gpucheck.engine import registry
    from pytest_gpucheck.instrument import build

    try:
        if arguments.fresh:
            build.distrust_cache()
        parts.tap_alone()
        parts.simulator()
        from pytest_gpucheck.device.simulator.extensions import bridge
        from pytest_gpucheck.device.simulator.ptx import interface

        interface.library()
        bridge.library()
        for check in registry.check_classes():
            check(Run(Path.cwd()), True).build()
    except (CannotStart, OSError) as error:
        print(f"gpucheck build: {error}", file=sys.stderr)
        return 2
    print(f"The native parts are ready in {build.cache_folder()}")
    return 0
