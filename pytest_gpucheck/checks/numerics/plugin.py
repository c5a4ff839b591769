"""The numerics check's pytest hooks, and the `watchpoints` fixture."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpucheck.api.check import CannotStart, Check, Test
from pytest_gpucheck.checks.numerics import options
from pytest_gpucheck.checks.numerics.check import Numerics
from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint
from pytest_gpucheck.checks.numerics.watch.fixture import Watchpoints
from pytest_gpucheck.in_pytest import session


def pytest_gpucheck_checks() -> list[type[Check]]:
    return [Numerics]


@pytest.fixture
def watchpoints(request: pytest.FixtureRequest) -> Watchpoints:
    """Adds and removes tensor watchpoints while the test runs."""
    engine = request.config.stash[session.ENGINE]
    check = engine.get(Numerics)
    # Started here and not by the fixture's name, which a project may use for one of its own.
    if check not in engine.active:
        check.start()
        check.begin_test(Test(request.node.nodeid, request.node))
        engine.active.append(check)
    return Watchpoints(check)


def pytest_sessionstart(session: pytest.Session) -> None:
    _prepare_dump(session.config)


def _prepare_dump(config: pytest.Config) -> None:
    with session.usage_errors():
        session.check_of(config, Numerics).prepare_dump()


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
    engine = item.config.stash[session.ENGINE]
    return check if (check := engine.get(Numerics)) in engine.active else None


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
