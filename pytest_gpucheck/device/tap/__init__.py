"""Observes operators, allocations and waits on a real or simulated GPU, and changes none of them.

Importing this imports torch, so a check does it in `start`.
"""

from pytest_gpucheck.device.tap.tap import LiveBlock, Tap, open_tap

__all__ = ["LiveBlock", "Tap", "open_tap"]
