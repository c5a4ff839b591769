"""Installs the simulator's parts, and tests that torch has taken them up."""

from __future__ import annotations

import atexit

import torch

from pytest_gpucheck.check import CannotStart
from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.simulator import (
    comm,
    graphs,
    history,
    memory,
    operators,
    patching,
    runtime,
    streams,
)
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import cuda


def start(devices: int, memory_bytes: int) -> str:
    """Returns the words for the header."""
    if torch.version.hip:
        raise CannotStart("it does not work with torch's ROCm build.")
    if cuda.is_initialized():
        raise CannotStart("a plugin or conftest has already used the real GPU.")
    devices = min(devices, len(cuda._parse_visible_devices()))
    native.install(devices, memory_bytes, gaps.message(""))
    gaps.add_source(native.take_gaps)
    try:
        runtime.install(devices, memory_bytes)
        for part in (operators, streams, memory, history, graphs, comm):
            part.install()
        for part in (runtime, operators, streams, memory, history, graphs, comm):
            patching.hide_from_dynamo(part)
        patching.update_importers()
        _self_test(devices)
    except Exception as error:
        raise CannotStart(f"it does not work with torch {torch.__version__} ({error!r}).") from error
    atexit.register(native.drain_autograd_threads)
    size = f"{memory_bytes / (1 << 30):.3g} GiB" if memory_bytes >= 1 << 30 else f"{memory_bytes >> 20} MiB"
    return f"{devices} simulated GPU{'s' * (devices != 1)} of {size}"


def _self_test(devices: int) -> None:
    """It leaves CUDA uninitialised, which tests can see."""
    if patching.C._accelerator_hooks_device_count() != devices or cuda.is_available() != bool(devices):
        raise RuntimeError("torch ignores the simulator's hooks")
    if devices and not native.kernels_work():
        raise RuntimeError("torch ignores the simulator's kernels")
