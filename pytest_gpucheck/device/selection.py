"""Chooses the device: a real GPU, the simulator, or none."""

from __future__ import annotations

import os
import re
import signal
import warnings
from collections.abc import Callable
from typing import Any

from pytest_gpucheck.api.check import CannotStart, DeviceKind, Run
from pytest_gpucheck.device.cards import A100, CARDS
from pytest_gpucheck.settings.settings import DEVICE, Setting, unknown_name

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
MAX_SIMULATED_DEVICES = 8
_PROBE_SECONDS = 20


def _byte_count(text: str | int) -> int | str:
    if text == "":
        return text
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmg]?)(?:i?b)?", str(text).strip().lower())
    if not match or not 1 << 20 <= (size := int(float(match[1]) * _UNITS[match[2]])) <= 1 << 46:
        raise ValueError(f"'{text}' is not a size from 1 MiB to 64 TiB, such as '2GiB' or '512MiB'.")
    return size


def _model(text: str) -> str:
    if (model := text.strip().upper()) not in CARDS:
        raise ValueError(unknown_name("GPU", text, CARDS))
    return model


def _device_count(count: int) -> int:
    if not 1 <= count <= MAX_SIMULATED_DEVICES:
        raise ValueError(f"{count} is not between 1 and {MAX_SIMULATED_DEVICES}.")
    return count


SIM_DEVICES = Setting("gpucheck_sim_devices", "The number of simulated GPUs.", 2, "int", clean=_device_count)
SIM_GPU = Setting("gpucheck_sim_gpu", f"The GPU to simulate: {', '.join(CARDS)}.", A100.model, clean=_model)
SIM_MEMORY: Setting[int | str] = Setting(
    "gpucheck_sim_memory", "The memory of each simulated GPU, if not the card's own.", "", clean=_byte_count
)
REAL_GPU: Setting[list[str]] = Setting(
    "gpucheck_real_gpu", "Node id patterns of tests to skip on the simulator, one per line.", [], "linelist"
)
SETTINGS: tuple[Setting[Any], ...] = (SIM_GPU, SIM_DEVICES, SIM_MEMORY, REAL_GPU)


def has_real_gpu() -> bool:
    from pytest_gpucheck.device import simulator
    from pytest_gpucheck.instrument.versions import import_torch

    torch = import_torch()
    if simulator.is_installed() or not torch.backends.cuda.is_built():
        return False
    # Asking starts the driver, after which no fork can use CUDA. So we ask here only if a fork finds none.
    return _holds_in_a_fork(torch.cuda.is_available) or bool(torch.cuda.is_available())


def _holds_in_a_fork(question: Callable[[], bool]) -> bool:
    if not hasattr(os, "fork"):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of forking with threads, which torch's idle pools count as.
        try:
            child = os.fork()
            if not child:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(_PROBE_SECONDS)
                    os._exit(0 if question() else 1)
                finally:
                    os._exit(1)
            return os.waitpid(child, 0)[1] == 0
        except OSError:
            return False


def open_device(run: Run, needed: bool, *, in_child: bool = False) -> DeviceKind:
    """`needed`: a selected check watches a device. Otherwise only an explicit choice imports torch."""
    wanted = run[DEVICE]
    if wanted == "none" or (wanted == "auto" and not needed):
        return "none"
    if wanted != "sim" and has_real_gpu():
        return "cuda"
    if wanted == "cuda":
        raise CannotStart(
            f"{DEVICE.option}=cuda, but torch finds no CUDA device. Use {DEVICE.option}=sim to simulate one."
        )
    from pytest_gpucheck.device import simulator

    if not in_child:
        simulator.stand_in_for_hidden_gpus()
    try:
        simulator.install(run[SIM_DEVICES], int(run[SIM_MEMORY] or 0), CARDS[run[SIM_GPU]])
    except CannotStart as error:
        raise CannotStart(
            f"the simulated GPU cannot start: {error}\n"
            "To run the checks that need no GPU, pass --gpucheck-checks=-races,-context"
        ) from None
    return "sim"


def describe_device(run: Run) -> str:
    if run.device == "none":
        return "no device"
    import torch

    from pytest_gpucheck.device import simulator
    from pytest_gpucheck.instrument.versions import describe_torch

    if run.device == "sim":
        return f"{simulator.describe()}, {describe_torch()}"
    # Asking for the device's name would initialise CUDA, which breaks tests that fork.
    count = torch.cuda.device_count()
    return f"{count} real GPU{'s' * (count != 1)}, {describe_torch()}"
