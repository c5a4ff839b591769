"""The numerics check's pytest hooks."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.api.in_pytest import check_of, usage_errors
from pytest_gpucheck.checks.numerics import options
from pytest_gpucheck.checks.numerics.check import Numerics
from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint


def pytest_sessionstart(session: pytest.Session) -> None:
    with usage_errors():
        check_of(session.config, Numerics).prepare_dump()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if hasattr(config, "workerinput"):  # A worker cannot end the run; the test's setup fails instead.
        return
    for item in items:
        for marker in item.iter_markers(options.MARKER):
            try:
                options.from_marker(marker)
            except BadWatchpoint as error:
                raise pytest.UsageError(f"gpucheck: {item.nodeid}: {error}") from None


def _active(item: pytest.Item) -> Numerics | None:
    return check if (check := check_of(item.config, Numerics)).in_test else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    problem = None
    try:
        if check := _active(item):
            check.add_markers()
    except (BadWatchpoint, CannotStart) as error:
        problem = error
    yield  # Other plugins expect their own setup to have run before their teardown.
    if problem:
        pytest.fail(f"gpucheck: usage error: {problem}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    yield
    if (check := _active(item)) and (problems := check.close_watcher()):
        pytest.fail("\n".join(f"gpucheck: usage error: {problem}" for problem in problems), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    if (check := _active(item)) and check.selected:
        check.calls.append(call)
    return (yield)
