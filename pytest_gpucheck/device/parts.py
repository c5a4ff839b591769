"""The device's native parts, each of which is otherwise built when a run first needs it."""

import importlib


def build_all() -> None:
    """Raises CannotStart. It needs no GPU, and simulates none."""
    importlib.import_module("pytest_gpucheck.device.simulator.library")
    from pytest_gpucheck.device.simulator.extensions import bridge
    from pytest_gpucheck.device.simulator.ptx import interface
    from pytest_gpucheck.device.tap import native

    native.load()
    interface.library()
    bridge.library()
