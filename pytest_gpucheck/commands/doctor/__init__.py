"""Check that torch, the GPU (real or simulated), our native parts and Z3 work on this machine."""

from __future__ import annotations

import argparse
import platform
import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from pytest_gpucheck.api.check import CannotStart, Run
from pytest_gpucheck.api.probes import Broken, Probe, Skipped, require
from pytest_gpucheck.device import selection
from pytest_gpucheck.engine import registry
from pytest_gpucheck.instrument.versions import import_torch
from pytest_gpucheck.settings.settings import DEVICE

_PACKAGES = ("pytest-gpucheck", "torch", "pytest", "numpy", "z3-solver")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", "cuda", "sim"),
        default="auto",
        help="auto (the default) takes a real GPU if there is one, and otherwise the simulator",
    )


def main(arguments: argparse.Namespace) -> int:
    versions = [f"{name} {_version(name)}" for name in _PACKAGES]
    print(", ".join([*versions, f"Python {platform.python_version()} on {platform.system()}"]))
    totals: Counter[str] = Counter()
    for probe in _probes(Run(Path.cwd(), {DEVICE.key: arguments.device})):
        outcome, text = outcome_of(probe)
        totals[outcome] += 1
        label = "FAILED" if outcome == "failed" else outcome
        print(f"{label:8}{textwrap.indent(text, ' ' * 10).lstrip()}", flush=True)
    print(", ".join(f"{totals[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))
    return 1 if totals["failed"] else 0


def outcome_of(probe: Probe) -> tuple[str, str]:
    try:
        probe.attempt()
    except Skipped as reason:
        return "skipped", f"{probe.claim} ({reason})"
    except (Broken, CannotStart) as error:
        text = str(error)
    except Exception as error:
        text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    else:
        return "passed", probe.claim
    return "failed", f"{probe.claim}\n{text}\nWhat to do: {probe.advice}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _probes(run: Run) -> Iterator[Probe]:
    """Each has been run before the next is made, so a later one can rely on an earlier one."""

    def open_device() -> None:
        run.device = selection.open_device(run, needed=True)
        print(f"device: {selection.describe_device(run)}")

    yield Probe(
        "torch imports, and is recent enough", import_torch, "Install it: pip install --upgrade torch"
    )
    yield Probe(
        "there is a CUDA runtime, real or simulated",
        open_device,
        "For a real GPU, run nvidia-smi, look at CUDA_VISIBLE_DEVICES and install a CUDA build of torch.\n"
        "The simulator needs Linux, a C++20 compiler and Python's headers.",
    )
    if run.device != "none":
        from pytest_gpucheck.commands.doctor import invariants

        for device in range(import_torch().cuda.device_count()):
            yield from invariants.probes(device)
    yield Probe("the tap sees operators, allocations and waits", lambda: _try_tap(run))
    for check in registry.check_classes():
        yield from check(run, True).probes()


def _try_tap(run: Run) -> None:
    if run.device == "none":
        raise Skipped("there is no device")
    from pytest_gpucheck.device.tap import self_test

    tap = self_test.the_tap()
    tap.acquire()
    try:
        self_test.on_device(tap)
        problem = tap.problem()
        require(not problem, problem)
    finally:
        tap.release()
