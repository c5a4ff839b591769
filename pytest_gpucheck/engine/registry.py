"""Finds the built-in checks: each package under `checks` has a pytest plugin, which imports no torch."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

from pytest_gpucheck import checks
from pytest_gpucheck.api.check import Check
from pytest_gpucheck.device import selection
from pytest_gpucheck.policy import policy
from pytest_gpucheck.settings import settings


def plugin_names() -> list[str]:
    return [f"{checks.__name__}.{found.name}.plugin" for found in pkgutil.iter_modules(checks.__path__)]


def check_classes() -> list[type[Check]]:
    return [
        check for name in plugin_names() for check in importlib.import_module(name).pytest_gpucheck_checks()
    ]


def settings_of_checking() -> list[settings.Setting[Any]]:
    """All but those of the reports."""
    of_checks = [setting for check in check_classes() for setting in check.settings]
    return [*settings.GENERAL, *policy.SETTINGS, *selection.SETTINGS, *of_checks]
