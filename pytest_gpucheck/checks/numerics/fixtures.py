"""The `watchpoints` fixture."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpucheck.checks.numerics.watch.fixture import Watchpoints


@pytest.fixture
def watchpoints(request: pytest.FixtureRequest) -> Watchpoints:
    """Adds and removes tensor watchpoints while the test runs."""
    from pytest_gpucheck.api.in_pytest import check_of
    from pytest_gpucheck.checks.numerics.check import Numerics
    from pytest_gpucheck.checks.numerics.watch.fixture import Watchpoints

    # Started here and not by the fixture's name, which a project may use for one of its own.
    return Watchpoints(check_of(request.config, Numerics, start=True))
