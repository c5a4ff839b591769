"""The lines of `gpucheck doctor` on what the user's own kernels need. A missing tool is no failure."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_gpucheck.api.check import Run
from pytest_gpucheck.api.probes import Probe, Skipped, require
from pytest_gpucheck.device import toolkit
from pytest_gpucheck.settings.settings import DEVICE


def probes(run: Run) -> Iterator[Probe]:
    def simulated() -> None:
        if run.device != "sim":
            raise Skipped(f"only the simulator does, which {DEVICE.option}=sim chooses")

    yield Probe("the device looks inside kernels", simulated, "")
    yield Probe(
        "nvcc compiles a kernel to PTX",
        _try_nvcc,
        f"Install a g++ that this nvcc supports, or take NVIDIA's wheels: {toolkit.INSTALL}",
    )
    yield Probe("torch finds ninja, to build extensions with", _try_ninja, "")
    yield Probe("Triton is installed", _try_triton, "")


def _try_nvcc() -> None:
    if not (home := toolkit.find()):
        raise Skipped(f"there is no nvcc; to check CUDA extensions, run: {toolkit.INSTALL}")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "probe.cu").write_text(
            "__global__ void probe(int* to) { *to = 1; }\n", encoding="utf-8"
        )
        command = [str(home / "bin" / "nvcc"), "-ptx", "-arch=compute_80", "probe.cu"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
    first = next((line for line in done.stderr.splitlines() if "error" in line or "fatal" in line), "")
    require(not done.returncode, f"{command[0]} fails: {first or done.stderr.strip()}")


def _try_ninja() -> None:
    if not shutil.which("ninja"):
        raise Skipped(f"it is not on PATH; to check CUDA extensions, run: {toolkit.INSTALL}")


def _try_triton() -> None:
    if not importlib.util.find_spec("triton"):
        raise Skipped("torch's CPU build does not bring it; to check Triton kernels, run: pip install triton")
