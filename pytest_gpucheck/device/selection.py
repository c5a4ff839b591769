"""Chooses the device: a real GPU, the simulator, or none."""

from __future__ import annotations

import os
import signal
import warnings
from collections.abc import Callable

from pytest_gpucheck.api.check import CannotStart, DeviceKind, Run
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.device import visibility
from pytest_gpucheck.device.cards import CARDS
from pytest_gpucheck.device.options import SIM_COMPILER, SIM_DEVICES, SIM_GPU, SIM_MEMORY
from pytest_gpucheck.settings.settings import DEVICE

_PROBE_SECONDS = 20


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


def open_device(run: Run, needed: bool) -> DeviceKind:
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

    if not run.in_child:
        visibility.stand_in_for_hidden_gpus()
    try:
        simulator.install(
            run[SIM_DEVICES], int(run[SIM_MEMORY] or 0), CARDS[run[SIM_GPU]], run[SIM_COMPILER] == "inductor"
        )
    except CannotStart as error:
        raise CannotStart(
            f"the simulated GPU cannot start: {error}\n"
            f"To run the checks that need no GPU, pass {DEVICE.option}=none"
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
    return f"{counted(torch.cuda.device_count(), 'real GPU')}, {describe_torch()}"


def sync_debug_setter() -> object:
    """The built-in function that `torch.cuda.set_sync_debug_mode` ends in, if there is one."""
    import torch

    from pytest_gpucheck.device import simulator

    if not simulator.is_installed():
        return getattr(torch._C, "_cuda_set_sync_debug_mode", None)
    from pytest_gpucheck.device.simulator.library import native

    return native.set_sync_debug_mode
