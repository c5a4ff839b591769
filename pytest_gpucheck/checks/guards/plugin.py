"""pytest's hooks for a test that claims to compile once."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpucheck.api.in_pytest import check_of
from pytest_gpucheck.checks.guards.check import GuardsCheck, claims_of
from pytest_gpucheck.checks.guards.options import ARGUMENTS, MARKER


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(MARKER):
        from pytest_gpucheck.checks.guards.once import BadClaim

        try:
            claims_of(item)
        except BadClaim as error:
            raise pytest.fail.Exception(f"{MARKER}{ARGUMENTS}: {error}.", pytrace=False) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """A marked test that skips or fails before it compiles has not broken its claim."""
    __tracebackhide__ = True
    result = yield
    if item.get_closest_marker(MARKER):
        check_of(item.config, GuardsCheck).ran_to_its_end = True
    return result
