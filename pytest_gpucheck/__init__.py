"""Turns GPU bugs in PyTorch code into pytest failures. Only the names listed here are public."""

from typing import TYPE_CHECKING, Any

from pytest_gpucheck.api.check import CannotStart, Check, Run, Test
from pytest_gpucheck.api.declare import declare_access
from pytest_gpucheck.api.findings import Count, Deferred, Evidence, Finding, Location, Rule, Unchecked
from pytest_gpucheck.engine.standalone import ChecksFailed, Report, checking

if TYPE_CHECKING:
    from pytest_gpucheck.checks.numerics.watch.dump import Dump

__all__ = [
    "CannotStart",
    "Check",
    "ChecksFailed",
    "Count",
    "Deferred",
    "Dump",
    "Evidence",
    "Finding",
    "Location",
    "Report",
    "Rule",
    "Run",
    "Test",
    "Unchecked",
    "checking",
    "declare_access",
]


def __getattr__(name: str) -> Any:
    if name == "Dump":  # It imports NumPy, which a pytest run should not wait for.
        from pytest_gpucheck.checks.numerics.watch.dump import Dump

        return Dump
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
