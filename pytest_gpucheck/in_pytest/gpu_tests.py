"""Remembers which tests did not use the GPU, and leaves those out if asked to."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_gpucheck.api.check import USED_GPU
from pytest_gpucheck.api.findings import Count
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.in_pytest.options import GPU_TESTS_ONLY
from pytest_gpucheck.in_pytest.runner import results_of

_KEY = "gpucheck/without-gpu"  # In pytest's cache: by node id, a digest of the test's file at the time.


class GpuTests:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._digest = functools.cache(self._read_digest)
        self._learnt: dict[str, str] = {}  # "" for a test that must run.

    @pytest.hookimpl(wrapper=True)  # Last, so that a plugin which splits the suite splits the same tests.
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        yield
        if not self._engine.run[GPU_TESTS_ONLY]:
            return
        if not hasattr(config, "cache"):
            raise pytest.UsageError(f"gpucheck: {GPU_TESTS_ONLY.option} needs pytest's cacheprovider plugin.")
        known = _remembered(config)
        left_out = {
            item: None for item in items if known.get(item.nodeid) == self._digest_of(item.nodeid) != ""
        }
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))

    @pytest.hookimpl(tryfirst=True)  # The controller takes the results off the report.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid, text = report.nodeid, getattr(report, "gpucheck_test", "")
        test = json.loads(text) if text else {}
        # Whatever a check has to say of a test, other than a count, is a reason to run it again.
        if (
            any(not isinstance(one, Count) or one.name == USED_GPU for one in results_of(report))
            or report.failed
            or (test and not test["finished"])
        ):
            self._learnt[nodeid] = ""
        elif test and any(
            check.counts_gpu_use for check in self._engine.selected if check.name in test["checks"]
        ):
            self._learnt.setdefault(nodeid, self._digest_of(nodeid))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        if self._learnt and hasattr(config, "cache") and not hasattr(config, "workerinput"):
            known = _remembered(config) | self._learnt
            config.cache.set(_KEY, {nodeid: digest for nodeid, digest in known.items() if digest})

    def _digest_of(self, nodeid: str) -> str:
        return self._digest(self._engine.run.root / nodeid.partition("::")[0])

    @staticmethod
    def _read_digest(path: Path) -> str:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:12] if path.is_file() else ""


def _remembered(config: pytest.Config) -> dict[str, str]:
    known = config.cache.get(_KEY, {})
    return known if isinstance(known, dict) else {}
