"""A simulated CUDA device: torch's CUDA paths, with every kernel on the CPU. Importing changes nothing."""

from __future__ import annotations

import dataclasses

from pytest_gpucheck.device import visibility
from pytest_gpucheck.device.cards import A100, Card

_description: str | None = None


def install(devices: int, memory_bytes: int = 0, model: Card = A100, inductor: bool = False) -> None:
    """Before anything uses CUDA; it cannot be undone. CUDA_VISIBLE_DEVICES can lower the count."""
    global _description
    if _description is None:
        from pytest_gpucheck.instrument.versions import import_torch

        torch, visible = import_torch(), devices
        if visibility.is_chosen():
            visible = min(devices, len(torch.cuda._parse_visible_devices()))
        from pytest_gpucheck.device.simulator.startup import offer_nvidia_smi, start

        card = dataclasses.replace(model, total_memory=memory_bytes or model.total_memory)
        _description = start(visible, card, inductor)
        offer_nvidia_smi(devices, card)  # Like the real one, it lists hidden GPUs too.


def is_installed() -> bool:
    return _description is not None


def describe() -> str:
    return _description or "no simulated GPU"


def set_sticky_error(message: str | None) -> None:
    """Makes every later CUDA call fail, as after a device-side assert. None repairs the device."""
    from pytest_gpucheck.device.simulator.library import native

    native.set_sticky_error(message)
