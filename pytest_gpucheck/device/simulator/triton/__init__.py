"""Lets Triton compile as for a real GPU, and runs its PTX. Importing this package imports Triton."""

from __future__ import annotations

import torch

from pytest_gpucheck.device.simulator.triton import driver, launcher, tuning


def install() -> None:
    if torch.cuda.is_available():
        for part in (driver, launcher, tuning):
            part.install()
