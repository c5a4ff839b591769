"""Watches the device while no test runs: conftests, imports, collection, and the time between tests."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpucheck.api.check import Test
from pytest_gpucheck.api.findings import Count, Result
from pytest_gpucheck.engine.engine import Engine

BEFORE, _BETWEEN = "(before the tests)", "(between tests)"


class Outside:
    """Each stretch is a test with no item, as a script is. The end of the run judges what they found."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stretch: Test | None = None
        self._results: list[Result] = []

    def begin(self, name: str) -> None:
        self._end()
        engine = self._engine
        checks = [check for check in engine.selected if check.needs_device and check.outside_pytest]
        if checks and engine.run.device != "none":
            self._stretch = Test(name, None, engine.run.sources)
            engine.begin_test(self._stretch, checks)

    def close(self) -> list[Result]:
        """After the last test. It adds what that test's children have done since."""
        self._end()
        results, self._results = self._results, []
        return results + self._engine.end_companions()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if not isinstance(collector, pytest.Class):
            self.begin(collector.nodeid if isinstance(collector, pytest.File) else BEFORE)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None]:
        self.begin(BEFORE)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Registered after the runner, so it lies around that.
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        self._end()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "teardown":
            self.begin(_BETWEEN)
        return report

    def _end(self) -> None:
        stretch, self._stretch = self._stretch, None
        for phase in ("call", "teardown") if stretch else ():
            found = self._engine.after_phase(stretch, phase, self._engine.active)  # type: ignore[arg-type]
            self._results += (result for result in found if not isinstance(result, Count))
