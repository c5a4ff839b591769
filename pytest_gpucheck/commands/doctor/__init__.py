"""Check that torch, the GPU (real or simulated), our native parts and Z3 work on this machine."""

from __future__ import annotations

import argparse
import platform
import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from pytest_gpucheck.api.check import Run
from pytest_gpucheck.api.probes import Probe, Skipped, require
from pytest_gpucheck.device import selection
from pytest_gpucheck.instrument.versions import import_torch
from pytest_gpucheck.settings.settings import DEVICE

_PACKAGES = ("pytest-gpucheck", "torch", "pytest", "numpy", "z3-solver")
_NATIVE = "Follow the message above. After a change of compiler, delete {cache} and run this again."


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
        outcome, text = probe.run()
        totals[outcome] += 1
        label = "FAILED" if outcome == "failed" else outcome
        print(f"{label:8}{textwrap.indent(text, ' ' * 10).lstrip()}", flush=True)
    print(", ".join(f"{totals[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))
    return 1 if totals["failed"] else 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _probes(run: Run) -> Iterator[Probe]:
    """Each has been run before the next is made, so a later one can rely on an earlier one."""
    from pytest_gpucheck.instrument.build import cache_folder

    def open_device() -> None:
        run.device = selection.open_device(run, needed=True)
        print(f"device: {selection.describe_device(run)}")

    yield Probe("Z3 proves and refutes", _try_z3, "Run: pip install --force-reinstall z3-solver")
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
    advice = _NATIVE.format(cache=cache_folder())
    yield Probe("the tap sees operators, allocations and waits", lambda: _try_tap(run), advice)
    yield Probe("the listener hears a change of torch's settings", _try_listener, advice)
    yield Probe("the screen sees a NaN being born", lambda: _try_screen(run), advice)


def _try_z3() -> None:
    import z3

    size, solver = z3.Int("size"), z3.Solver()
    solver.add(size >= 2, size % 2 == 1, size < 4)
    require(solver.check() == z3.sat and solver.model()[size] == 3, "it finds no odd number between 2 and 4")
    solver.add(size != 3)
    require(solver.check() == z3.unsat, "it finds a second odd number between 2 and 4")


def _try_tap(run: Run) -> None:
    if run.device == "none":
        raise Skipped("there is no device")
    from pytest_gpucheck.device.tap import open_tap, self_test

    with open_tap() as tap:
        self_test.on_device(tap)
        problem = tap.problem()
        require(not problem, problem)


def _try_listener() -> None:
    torch = import_torch()
    from pytest_gpucheck.checks.context import extension

    heard: list[bool] = []
    extension.load("listen").listen(torch._C._set_grad_enabled, lambda: heard.append(torch.is_grad_enabled()))
    try:
        with torch.no_grad():
            pass
    finally:
        extension.load("listen").listen(torch._C._set_grad_enabled, None)
    require(heard[:1] == [False], "leaks will be blamed on whole tests, with no line")


def _try_screen(run: Run) -> None:
    import_torch()
    from pytest_gpucheck.checks.numerics.births.screen import Screen

    Screen(run).close()  # It tests itself.
