"""Sets the plugin up for one pytest run."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import functools
import json
import os
import re
from typing import Any

import pytest

from pytest_gpucheck.api.check import CannotStart, Check, Run
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.api.in_pytest import HOST, usage_errors
from pytest_gpucheck.device import selection, visibility
from pytest_gpucheck.engine import registry
from pytest_gpucheck.engine.children.parent import follow_children
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.in_pytest.controller import Controller
from pytest_gpucheck.in_pytest.gpu_tests import GpuTests
from pytest_gpucheck.in_pytest.options import GPU_TESTS_ONLY, all_settings
from pytest_gpucheck.in_pytest.outside import BEFORE, Outside
from pytest_gpucheck.in_pytest.real_gpu import RealGpuTests
from pytest_gpucheck.in_pytest.runner import Runner
from pytest_gpucheck.in_pytest.survey import WORKER_KEY, Surveyor
from pytest_gpucheck.instrument import build
from pytest_gpucheck.instrument.imports import ImportWatcher
from pytest_gpucheck.policy.options import IGNORE, SEVERITY
from pytest_gpucheck.policy.policy import Policy, baseline_path
from pytest_gpucheck.reporting import outputs
from pytest_gpucheck.settings import files, settings

_ONLY_LISTING = ("collectonly", "showfixtures", "show_fixtures_per_test", "markers", "cacheshow")
_SWITCH_IT_ON = ("gpucheck_update_baseline", settings.STRICT.key, settings.CONFIRM.key, GPU_TESTS_ONLY.key)
_ENGINE = pytest.StashKey[Engine]()
_OPENER: pytest.StashKey[_Opener] = pytest.StashKey()
_RUNNER = pytest.StashKey[Runner]()


def open_engine(config: pytest.Config, options: argparse.Namespace) -> Engine:
    if capture := config.pluginmanager.getplugin("capturemanager"):
        config.add_cleanup(functools.partial(setattr, build, "uncaptured", build.uncaptured))
        build.uncaptured = capture.global_and_fixture_disabled
    with usage_errors():
        values = {setting.key: setting.read(config, options) for setting in all_settings()}
        if any(vars(options)[name] for name in _SWITCH_IT_ON) and options.gpucheck is None:
            values[settings.ENABLED.key] = True
        if "PYTEST_XDIST_WORKER" not in os.environ:  # Before a conftest or a build can end the process.
            _claim_reports(Run(config.rootpath, values), options)
        engine = config.stash[_ENGINE] = Engine(Run(config.rootpath, values, config))
        config.add_cleanup(engine.stop)
        follow_children(engine)

        opener = config.stash[_OPENER] = _Opener(engine, config, options)

        def add(check_classes: list[type[Check]]) -> None:
            with usage_errors():
                engine.add(check_classes)
                if opener.is_due:  # A conftest's check may be the first to need a device.
                    opener.open_device()

        add(registry.check_classes())
        config.hook.pytest_gpucheck_checks.call_historic(add)
        runner = config.stash[HOST] = config.stash[_RUNNER] = Runner(engine)
        config.pluginmanager.register(runner, "gpucheck-runner")
        for module in registry.modules("plugin"):
            config.pluginmanager.register(module, module.__name__)
        if engine.run[settings.ENABLED]:
            config.pluginmanager.register(opener.outside, "gpucheck-outside")
            opener.await_torch()
    return engine


class _Opener:
    """Opens the device when a conftest imports torch, since it may first set variables that torch reads.

    If none does, `attach` opens it.
    """

    def __init__(self, engine: Engine, config: pytest.Config, options: argparse.Namespace) -> None:
        self.is_due = False
        self.outside = Outside(engine)
        self._engine, self._config = engine, config
        self._directs = _only_directs(options)
        self._imports = ImportWatcher({"torch": lambda _: self._open()})
        self._error: CannotStart | None = None

    def await_torch(self) -> None:
        visibility.stand_in_for_hidden_gpus()
        self._config.add_cleanup(self._imports.stop)
        self._imports.start()

    def open_now(self) -> None:
        self._open()
        if self._error:
            raise self._error

    def open_device(self) -> None:
        run = self._engine.run
        if run[settings.ENABLED] and run.device == "none" and not (self._directs or self._error):
            run.device = selection.open_device(run, any(one.needs_device for one in self._engine.selected))
            if run.device == "sim":
                self._config.pluginmanager.register(RealGpuTests(self._engine), "gpucheck-real-gpu")

    def _open(self) -> None:
        self._imports.stop()
        if self.is_due:
            return
        self.is_due = True
        try:
            self.open_device()
            if not self._directs:
                self._engine.start_selected()
                self.outside.begin(BEFORE)
        except CannotStart as error:  # Raised here, it would fail the conftest's import.
            self._error = error


def _claim_reports(run: Run, options: argparse.Namespace) -> None:
    # With the plugin off, the reports that the ini file names are left for the runs that have it on.
    wanted = {
        key: value for key, value in run.values.items() if run[settings.ENABLED] or vars(options).get(key)
    }
    junit = filter(None, [vars(options).get("xmlpath")])
    outputs.refuse_bad_paths(wanted, [baseline_path(run), *junit])
    if not any(vars(options).get(name) for name in _ONLY_LISTING):
        outputs.remove_earlier(wanted, unfinished=run[settings.ENABLED])


def attach(config: pytest.Config) -> Runner:
    # A plugin that a conftest names is loaded too late for the hook that opens the engine.
    engine = config.stash.get(_ENGINE, None) or open_engine(config, config.option)
    is_worker, directs = hasattr(config, "workerinput"), _only_directs(config.option)
    with usage_errors():
        policy = _policy_of_controller(engine, config) if is_worker else _own_policy(engine, config)
        config.stash[_OPENER].open_now()
        if not directs:
            engine.start_selected()
    runner, surveyor = config.stash[_RUNNER], Surveyor(engine, config.stash[_OPENER].outside)
    runner.policy = policy
    register = config.pluginmanager.register
    register(surveyor, "gpucheck-surveyor")
    register(_LateChecks(engine, policy), "gpucheck-late-checks")
    if engine.run[settings.CONFIRM]:
        from pytest_gpucheck.in_pytest.confirmer import Confirmer

        register(confirmer := Confirmer(runner), "gpucheck-confirmer")
        surveyor.confirmed = confirmer.confirmed
    if engine.run[settings.ENABLED]:
        register(GpuTests(engine), "gpucheck-gpu-tests")
    if not is_worker:
        device = "the devices of the remote workers" if directs else ""
        register(Controller(policy, runner, surveyor, device), "gpucheck-controller")
    return runner


def _only_directs(options: argparse.Namespace) -> bool:
    """Whether this is the controller of remote workers, whose machine needs neither GPU nor compiler."""
    specs = getattr(options, "tx", None) or ()
    distributes = getattr(options, "dist", "no") != "no" or getattr(options, "distload", False)
    keys = {key for spec in specs for key in re.split(r"//|^\d+\*", spec)}  # As in 2*popen//python=python3.
    local = getattr(options, "numprocesses", None) or "popen" in keys
    return bool(specs and distributes and not local and "PYTEST_XDIST_WORKER" not in os.environ)


def _own_policy(engine: Engine, config: pytest.Config) -> Policy:
    enabled = engine.run[settings.ENABLED]
    policy = engine.policy(updating=enabled and config.option.gpucheck_update_baseline)
    _claim_reports(engine.run, config.option)  # Again, since a worker's child has its environment.
    if enabled:
        _refuse_unknown_keys(config)
    # While the plugin is off, only a test that asks for a check can meet the baseline.
    with contextlib.nullcontext() if enabled else contextlib.suppress(BadFile):
        policy.read_baseline()
    return policy


def _policy_of_controller(engine: Engine, config: pytest.Config) -> Policy:
    """A remote worker may have neither the baseline nor the ini file."""
    sent = json.loads(vars(config)["workerinput"].get(WORKER_KEY, "null"))
    if not sent:
        return engine.policy()
    for setting in (settings.ENABLED, settings.CHECKS):
        if engine.run.values[setting.key] != sent[setting.key]:
            raise settings.BadSetting(
                f"{setting.key} differs between a worker and the controller. "
                f"Give the worker the ini file, or pass {setting.option} on the command line."
            )
    engine.run.values = {**engine.run.values, SEVERITY.key: sent[SEVERITY.key], IGNORE.key: sent[IGNORE.key]}
    policy = engine.policy(sent["updating"])
    policy.allowances = sent["allowances"]
    return policy


def _refuse_unknown_keys(config: pytest.Config) -> None:
    """pytest only warns of them, and a misspelt severity or baseline would change what fails."""
    keys = [setting.key for setting in all_settings()]
    for written in files.values_of(config):
        key = settings.normal_key(written)
        if key not in keys and (
            key.startswith("gpucheck_") or difflib.get_close_matches(key, keys, cutoff=0.85)
        ):
            try:
                config.getini(written)  # Another plugin may have declared it.
            except ValueError:
                raise settings.BadSetting(settings.unknown_name("ini key", written, keys)) from None


class _LateChecks:
    """Only after collection is every conftest loaded, and so every check known."""

    def __init__(self, engine: Engine, policy: Policy) -> None:
        self.policy = policy
        self.engine = engine

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        if self.engine.run[settings.ENABLED]:
            with usage_errors():
                self.engine.refuse_unknown_checks()
                self.policy.refuse_unknown_rules()
                self.engine.start_selected()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        shared = (settings.ENABLED, settings.CHECKS, SEVERITY, IGNORE)
        sent = {setting.key: self.engine.run.values[setting.key] for setting in shared}
        baseline = {"updating": self.policy.updating, "allowances": self.policy.allowances}
        node.workerinput[WORKER_KEY] = json.dumps({**sent, **baseline})
