"""Turns GPU bugs in PyTorch code into pytest failures. Only the names listed here are public."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpucheck.api.check import CannotStart, Check, Run, Test
    from pytest_gpucheck.api.declare import declare_access
    from pytest_gpucheck.api.findings import Count, Deferred, Evidence, Finding, Location, Rule, Unchecked
    from pytest_gpucheck.checks.numerics.watch.dump import Dump
    from pytest_gpucheck.engine.standalone import ChecksFailed, Report, checking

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

# pytest would rewrite the assertions of all our modules, and has no public way to decline. Where it cannot
# keep the result, as in a fresh CI job, that takes over half as long as importing torch.
for _finder in sys.meta_path:
    getattr(_finder, "_must_rewrite", set()).discard(__name__)

_HOMES = {
    "api.check": ("CannotStart", "Check", "Run", "Test"),
    "api.declare": ("declare_access",),
    "api.findings": ("Count", "Deferred", "Evidence", "Finding", "Location", "Rule", "Unchecked"),
    "checks.numerics.watch.dump": ("Dump",),
    "engine.standalone": ("ChecksFailed", "Report", "checking"),
}


def __getattr__(name: str) -> Any:
    """Each name is loaded at first use, since every pytest run imports this package."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
