"""The entry point. It loads in every pytest run, so it imports only what declaring the options needs."""

from __future__ import annotations

import pytest

from pytest_gpucheck.api.in_pytest import HOST
from pytest_gpucheck.engine import registry
from pytest_gpucheck.in_pytest import hookspecs, options, sleeper
from pytest_gpucheck.policy.options import UPDATE_OPTION


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    for module in registry.modules("fixtures"):
        if not pluginmanager.is_registered(module):
            pluginmanager.register(module, module.__name__)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpucheck", "GPU bugs in PyTorch code")
    for setting in options.all_settings():
        setting.declare(parser)
    group.addoption(
        "--no-gpucheck", dest="gpucheck", action="store_false", default=None, help="Switch gpucheck off."
    )
    group.addoption(
        UPDATE_OPTION,
        action="store_true",
        help="Record this run's findings in the baseline, so that from now on only new ones fail.",
    )


@pytest.hookimpl(tryfirst=True)  # Conftests ask torch for CUDA, so the device comes before them.
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser) -> None:
    options.accept_other_spellings(early_config, parser)
    given = early_config.known_args_namespace
    if not (given.help or given.version) and sleeper.is_asked_for(early_config, given):
        from pytest_gpucheck.in_pytest import session

        session.open_engine(early_config, given)


def pytest_configure(config: pytest.Config) -> None:
    for marker in options.all_markers():
        config.addinivalue_line("markers", marker)
    if config.option.help or config.option.version:
        return
    if HOST in config.stash or sleeper.is_asked_for(config, config.option):
        from pytest_gpucheck.in_pytest import session

        session.attach(config)
    else:
        config.stash[HOST] = asleep = sleeper.Sleeper(config)
        config.pluginmanager.register(asleep, "gpucheck-sleeper")
