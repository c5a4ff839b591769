"""A simulated CUDA device: torch's CUDA paths, with every kernel on the CPU. Importing changes nothing."""

from __future__ import annotations

_description: str | None = None


def install(devices: int, memory_bytes: int) -> None:
    """Before anything uses CUDA; it cannot be undone. CUDA_VISIBLE_DEVICES can lower the count."""
    global _description
    if _description is None:
        from pytest_gpucheck.device.versions import import_torch

        import_torch()
        from pytest_gpucheck.device.simulator.startup import start

        _description = start(devices, memory_bytes)


def is_installed() -> bool:
    return _description is not None


def describe() -> str:
    return _description or "no simulated GPU"


def set_sticky_error(message: str | None) -> None:
    """Makes every later CUDA call fail, as after a device-side assert. None repairs the device."""
    from pytest_gpucheck.device.simulator.library import native

    native.set_sticky_error(message)
