"""Sets the plugin up for one pytest run."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import pytest

from pytest_gpucheck import builtin, settings
from pytest_gpucheck.check import CannotStart, Check, Run
from pytest_gpucheck.controller import Controller
from pytest_gpucheck.device import selection
from pytest_gpucheck.engine import Engine
from pytest_gpucheck.real_gpu import MARKER_HELP, RealGpuTests
from pytest_gpucheck.runner import Runner

AnyCheck = TypeVar("AnyCheck", bound=Check)
ENGINE = pytest.StashKey[Engine]()


def all_settings() -> list[settings.Setting[Any]]:
    of_checks = [setting for check in builtin.check_classes() for setting in check.settings]
    return [*settings.GENERAL, *selection.SETTINGS, *of_checks]


def all_markers() -> list[str]:
    return [MARKER_HELP, *(marker for check in builtin.check_classes() for marker in check.markers)]


def check_of(config: pytest.Config, cls: type[AnyCheck]) -> AnyCheck:
    """The run's instance of a check, for that check's own fixtures and pytest hooks."""
    return config.stash[ENGINE].get(cls)


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except (settings.BadSetting, CannotStart) as error:
        raise pytest.UsageError(f"gpucheck: {error}") from None


def open_engine(config: pytest.Config, options: argparse.Namespace) -> Engine:
    with usage_errors():
        values = {setting.key: setting.read(config, options) for setting in all_settings()}
        engine = config.stash[ENGINE] = Engine(Run(config.rootpath, values, config))
        config.add_cleanup(engine.stop)

        def add(check_classes: list[type[Check]]) -> None:
            with usage_errors():
                engine.add(check_classes)

        config.hook.pytest_gpucheck_checks.call_historic(add)
        if engine.run[settings.ENABLED]:
            needed = any(check.needs_device for check in engine.selected)
            engine.run.device = selection.open_device(engine.run, needed)
    return engine


def attach(config: pytest.Config) -> None:
    # A plugin that a conftest names is loaded too late for the hook that opens the engine.
    engine = config.stash.get(ENGINE, None) or open_engine(config, config.option)
    with usage_errors():
        engine.start_selected()
    register = config.pluginmanager.register
    register(Runner(engine), "gpucheck-runner")
    register(_LateChecks(engine), "gpucheck-late-checks")
    if engine.run.device == "sim":
        register(RealGpuTests(engine), "gpucheck-real-gpu")
    if not hasattr(config, "workerinput"):
        register(Controller(engine), "gpucheck-controller")


class _LateChecks:
    """Only after collection is every conftest loaded, and so every check known."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        if self.engine.run[settings.ENABLED]:
            with usage_errors():
                self.engine.refuse_unknown_checks()
                self.engine.start_selected()
