"""Everything that the plugin declares to pytest. Every pytest run loads this module, so it imports little."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_gpucheck.engine import registry
from pytest_gpucheck.reporting.options import SETTINGS as OF_REPORTS
from pytest_gpucheck.settings import files, settings

REAL_GPU_MARKER = "gpucheck_real_gpu"
IGNORE_MARKER = "gpucheck_ignore"
EXPECT_MARKER = "gpucheck_expect"
_MARKERS = {
    REAL_GPU_MARKER: "(reason): skip this test on gpucheck's simulated GPU, and count it as not checked.",
    IGNORE_MARKER: "(*rules, reason=''): findings of these rules, or of all, do not count in this test.",
    EXPECT_MARKER: "(*rules, reason=''): this test must get a finding of each rule, and still passes.",
}
GPU_TESTS_ONLY = settings.Setting(
    "gpucheck_gpu_tests_only",
    "Leave out the tests that did not use the GPU in an earlier run.",
    False,
    "bool",
    metavar="",
)


def all_settings() -> list[settings.Setting[Any]]:
    return [*registry.settings_of_checking(), *OF_REPORTS, GPU_TESTS_ONLY]


def all_markers() -> list[str]:
    return [name + text for name, text in (_MARKERS | registry.markers()).items()]


def accept_other_spellings(config: pytest.Config, parser: pytest.Parser) -> None:
    """Keeps pytest from calling `GPUCHECK_STRICT` unknown: `Setting.read` accepts it."""
    keys = {setting.key for setting in all_settings()}
    for written in files.values_of(config):
        if written not in keys and settings.normal_key(written) in keys:
            parser.addini(written, f"The same as {settings.normal_key(written)}.")
