"""Stands in for the plugin until something asks for it, so that a run without it pays for nothing."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

import pytest

from pytest_gpucheck.engine import registry
from pytest_gpucheck.in_pytest.options import all_settings
from pytest_gpucheck.settings.settings import ENABLED, STRICT, BadSetting

if TYPE_CHECKING:
    from pytest_gpucheck.api.in_pytest import AnyCheck
    from pytest_gpucheck.in_pytest.runner import Runner


def is_asked_for(config: pytest.Config, options: argparse.Namespace) -> bool:
    if options.gpucheck_update_baseline or any(getattr(options, one.key, None) for one in all_settings()):
        return True
    # The controller of xdist collects nothing, so it could not tell that a test has a marker.
    if (
        any(getattr(options, name, None) for name in ("numprocesses", "tx"))
        or "PYTEST_XDIST_WORKER" in os.environ
    ):
        return True
    try:
        return ENABLED.read(config, options) or STRICT.read(config, options)
    except BadSetting:  # The session reports it.
        return True


class Sleeper:
    """A check's marker or fixture, or a project's own check, may want a test even if the plugin is off."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._item: pytest.Item | None = None
        self._markers = frozenset(registry.markers())

    def check(self, cls: type[AnyCheck], start: bool) -> AnyCheck:
        runner = self._wake()
        if self._item:
            runner.begin(self._item)
        return runner.check(cls, start)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        has_own_check = self._config.hook.pytest_gpucheck_checks.get_hookimpls()
        if has_own_check or any(marker.name in self._markers for marker in item.iter_markers()):
            self._wake()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """A conftest may have added markers since."""
        for item in session.items:
            if self._config.pluginmanager.is_registered(self):
                self.pytest_itemcollected(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._item = item

    def _wake(self) -> Runner:
        from pytest_gpucheck.in_pytest import session

        self._config.pluginmanager.unregister(self)
        return session.attach(self._config)
