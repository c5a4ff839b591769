"""Finds the built-in checks: each package under `checks` has a pytest plugin, which imports no torch."""

from __future__ import annotations

import importlib
import pkgutil

from pytest_gpucheck import checks
from pytest_gpucheck.check import Check


def plugin_names() -> list[str]:
    return [f"{checks.__name__}.{found.name}.plugin" for found in pkgutil.iter_modules(checks.__path__)]


def check_classes() -> list[type[Check]]:
    return [
        check for name in plugin_names() for check in importlib.import_module(name).pytest_gpucheck_checks()
    ]
