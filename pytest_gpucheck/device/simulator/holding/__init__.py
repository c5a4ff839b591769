"""Runs queued work as late as CUDA allows. `device/simulation.py` switches it on."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_gpucheck.device.simulator.holding.bridge import Bridge

# While there is one, work that is not an operator's kernel must go through it too.
current: Bridge | None = None
