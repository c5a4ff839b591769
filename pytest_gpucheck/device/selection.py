"""Chooses the device: a real GPU, the simulator, or none."""

from __future__ import annotations

import re
from typing import Any

from pytest_gpucheck.check import CannotStart, DeviceKind, Run
from pytest_gpucheck.settings import DEVICE, Setting

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
MAX_SIMULATED_DEVICES = 8


def _byte_count(text: str | int) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]?)(?:i?b)?", str(text).strip().lower())
    if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < 1 << 20:
        raise ValueError(f"'{text}' is not a size of 1 MiB or more, such as '2GiB' or '512MiB'.")
    return size


def _device_count(count: int) -> int:
    if not 1 <= count <= MAX_SIMULATED_DEVICES:
        raise ValueError(f"{count} is not between 1 and {MAX_SIMULATED_DEVICES}.")
    return count


SIM_DEVICES = Setting("gpucheck_sim_devices", "The number of simulated GPUs.", 2, "int", clean=_device_count)
SIM_MEMORY = Setting("gpucheck_sim_memory", "The memory of each simulated GPU.", 2 << 30, clean=_byte_count)
REAL_GPU: Setting[list[str]] = Setting(
    "gpucheck_real_gpu", "Node id patterns of tests to skip on the simulator, one per line.", [], "linelist"
)
SETTINGS: tuple[Setting[Any], ...] = (SIM_DEVICES, SIM_MEMORY, REAL_GPU)


def has_real_gpu() -> bool:
    from pytest_gpucheck.device import simulator
    from pytest_gpucheck.device.versions import import_torch

    return bool(import_torch().cuda.is_available()) and not simulator.is_installed()


def open_device(run: Run, needed: bool) -> DeviceKind:
    """`needed`: a selected check watches a device. Otherwise only an explicit choice imports torch."""
    wanted = run[DEVICE]
    if wanted == "none" or (wanted == "auto" and not needed):
        return "none"
    if has_real_gpu() and wanted != "sim":
        return "cuda"
    if wanted == "cuda":
        raise CannotStart(
            f"{DEVICE.option}=cuda, but torch finds no CUDA device. Use {DEVICE.option}=sim to simulate one."
        )
    from pytest_gpucheck.device import simulator
    from pytest_gpucheck.device.versions import import_torch

    try:
        simulator.install(run[SIM_DEVICES], run[SIM_MEMORY])
    except CannotStart as error:
        raise CannotStart(
            f"the simulated GPU cannot start: {error}\n"
            "To run the checks that need no GPU, pass --gpucheck-checks=-races,-context"
        ) from None
    if not import_torch().cuda.is_available():
        raise CannotStart(
            "CUDA_VISIBLE_DEVICES hides every GPU, the simulated ones too. Unset it and pass "
            f"{DEVICE.option}=sim, or pass --gpucheck-checks=-races,-context to run the other checks."
        )
    return "sim"


def describe_device(run: Run) -> str:
    if run.device == "none":
        return "no device"
    import torch

    from pytest_gpucheck.device import simulator
    from pytest_gpucheck.device.versions import describe_torch

    if run.device == "sim":
        return f"{simulator.describe()}, {describe_torch()}"
    # Asking for the device's name would initialise CUDA, which breaks tests that fork.
    count = torch.cuda.device_count()
    return f"{count} real GPU{'s' * (count != 1)}, {describe_torch()}"
