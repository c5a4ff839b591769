"""The ini keys and the marker of the guards check."""

from __future__ import annotations

import math

from pytest_gpucheck.settings.settings import Setting

MARKER = "gpucheck_compiles_once"
ARGUMENTS = "(*inputs, dim=0, min=2, max)"
MARKERS = {
    MARKER: f"{ARGUMENTS}: prove that one compiled graph serves every size of these inputs in the range."
}


def _seconds(value: float | str) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"expected a number of seconds above 0, not {value}.")
    return min(float(value), 1e5)  # Timers take no more.


SECONDS = Setting(
    "gpucheck_guards_seconds", "CPU seconds for proving one graph's guards.", 10.0, "float", clean=_seconds
)
TOTAL_SECONDS = Setting(
    "gpucheck_guards_total_seconds",
    "Seconds for proving all guards of a run.",
    300.0,
    "float",
    clean=_seconds,
)
SETTINGS = (SECONDS, TOTAL_SECONDS)
