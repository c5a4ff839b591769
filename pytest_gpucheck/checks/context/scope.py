"""Marks out what counts as the test: its function and its function-scoped fixtures."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpucheck.checks.context.memory import Holdings

if TYPE_CHECKING:
    from pytest_gpucheck.checks.context.inspector import Inspector, WiderFixture


class Scope:
    """A pytest plugin, registered only while the check runs."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._item: pytest.Item | None = None
        self._has_finalizer = False
        self._wider: dict[pytest.FixtureDef[Any], WiderFixture] = {}

    def begin(self, item: pytest.Item) -> None:
        self._item, self._has_finalizer = item, False

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            self._add_finalizer()
            return (yield)
        inspector = self._inspector
        fixture = inspector.guarded(inspector.enter_fixture, fixturedef.argname, request.scope)
        try:
            return (yield)
        finally:
            if fixture:
                inspector.guarded(inspector.leave_fixture, fixture)
                self._wider[fixturedef] = fixture
                # The last to be added runs first, just before the fixture's own teardown.
                fixturedef.addfinalizer(lambda: inspector.guarded(inspector.resume_fixture, fixture))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixture := self._wider.pop(fixturedef, None):
            self._inspector.guarded(self._inspector.close_fixture, fixture)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._add_finalizer()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        inspector = self._inspector
        inspector.current_call = call
        inspector.has_failed |= item is self._item and call.excinfo is not None
        try:
            return (yield)
        finally:
            inspector.current_call = None
            if call.when == "teardown":
                self._item = None

    def _add_finalizer(self) -> None:
        """Being the item's first, it runs after the function's fixtures have ended, and before wider ones."""
        if self._item and not self._has_finalizer:
            self._has_finalizer = True
            self._item.addfinalizer(self._end_test)

    def _end_test(self) -> None:
        self._inspector.guarded(self._inspector.end_test, self._holdings)

    def _holdings(self) -> Holdings:
        owners = [fixturedef.cached_result[0] for fixturedef in self._wider if fixturedef.cached_result]
        arguments = getattr(self._item, "funcargs", {})
        is_wider = {id(value) for value in owners}.__contains__
        requested = [value for value in arguments.values() if is_wider(id(value))]
        own = [value for value in arguments.values() if not is_wider(id(value))]
        for fixturedef in self._wider:
            # They hold the variables of a fixture that yields.
            owners += getattr(fixturedef, "_finalizers", ())
        for base in getattr(getattr(self._item, "cls", None), "__mro__", ())[:-1]:
            owners += vars(base).values()
        if (instance := getattr(self._item, "_instance", None)) is not None:
            own += instance, getattr(self._item, "_obj", None)  # The test is a method bound to it.
        return Holdings(requested, owners, own)
