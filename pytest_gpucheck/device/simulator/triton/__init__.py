"""Runs Triton kernels in Triton's interpreter. Importing this package imports Triton."""

from __future__ import annotations

from pytest_gpucheck.device.simulator.triton import bfloat16, driver, launch, libdevice


def install() -> None:
    for part in (driver, launch, bfloat16, libdevice):
        part.install()
