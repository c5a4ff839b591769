"""Turns GPU bugs in PyTorch code into pytest failures. Only the names listed here are public."""

from typing import TYPE_CHECKING, Any

from pytest_gpucheck.check import CannotStart, Check, Run, Test
from pytest_gpucheck.findings import Evidence, Finding, Location, Rule, Unchecked

if TYPE_CHECKING:
    from pytest_gpucheck.checks.numerics.watch.dump import Dump

__all__ = [
    "CannotStart",
    "Check",
    "Dump",
    "Evidence",
    "Finding",
    "Location",
    "Rule",
    "Run",
    "Test",
    "Unchecked",
]


def __getattr__(name: str) -> Any:
    if name == "Dump":  # It imports NumPy, which a pytest run should not wait for.
        from pytest_gpucheck.checks.numerics.watch.dump import Dump

        return Dump
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
