"""Finds the built-in checks. Each is a folder of `checks`, with these modules:

`check.py` defines its one `Check`. `options.py` lists its `SETTINGS` and `MARKERS`, and `fixtures.py` holds
its fixtures: every pytest run loads these two, so they import little. `plugin.py` holds its pytest hooks.
Only `check.py` is required.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pytest_gpucheck import checks

if TYPE_CHECKING:
    from pytest_gpucheck.api.check import Check
    from pytest_gpucheck.settings.settings import Setting


@functools.cache
def modules(name: str) -> list[ModuleType]:
    """The module of this name from each check that has one."""
    folders = sorted(path.parent.name for root in checks.__path__ for path in Path(root).glob(f"*/{name}.py"))
    return [importlib.import_module(f"{checks.__name__}.{folder}.{name}") for folder in folders]


def check_classes() -> list[type[Check]]:
    from pytest_gpucheck.api.check import Check

    return [
        value
        for module in modules("check")
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__ and issubclass(value, Check)
    ]


def markers() -> dict[str, str]:
    """The help of each of the checks' markers, by its name."""
    return {name: text for one in modules("options") for name, text in getattr(one, "MARKERS", {}).items()}


def settings_of_checking() -> list[Setting[Any]]:
    """All but those of the reports."""
    from pytest_gpucheck.device import options as device
    from pytest_gpucheck.policy import options as policy
    from pytest_gpucheck.settings import settings

    of_checks = [setting for module in modules("options") for setting in getattr(module, "SETTINGS", ())]
    return [*settings.GENERAL, *policy.SETTINGS, *device.SETTINGS, *of_checks]
