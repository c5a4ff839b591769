"""How a project's own check plugs in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpucheck.api.check import Check


@pytest.hookspec(historic=True)  # So that conftests found during collection are asked too.
def pytest_gpucheck_checks() -> Sequence[type[Check]]:  # type: ignore[empty-body]
    """Returns the classes of further checks.

    Mark an implementation with `@pytest.hookimpl(optionalhook=True)`, or pytest cannot start
    where pytest-gpucheck is not installed.
    """
