"""On the simulator: skips the tests that need real hardware, and says where a failure happened."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpucheck.api.check import Test
from pytest_gpucheck.device import gaps, mixing
from pytest_gpucheck.device.options import REAL_GPU
from pytest_gpucheck.engine.children.child import gap_that_stopped_a_child
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.in_pytest.options import REAL_GPU_MARKER
from pytest_gpucheck.in_pytest.runner import add_results, append_to_failure, failing, results_of, skip
from pytest_gpucheck.settings.patterns import matches_nodeid

_WHERE_IT_RAN = (
    "This test ran on gpucheck's simulated GPU. If it depends on a real GPU's random numbers, rounding or\n"
    f"timing, mark it with @pytest.mark.{REAL_GPU_MARKER}, or list it under {REAL_GPU.key} in the ini file."
)
_REAL_TOO = "This test ran on gpucheck's simulated GPU. A real GPU also refuses tensors from two devices."
_NEEDS_HARDWARE = pytest.StashKey[str]()


class RealGpuTests:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            if reason := self._reason_for_hardware(item):
                item.stash[_NEEDS_HARDWARE] = reason
                item.add_marker(pytest.mark.skip(reason=reason))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        reasons = gaps.take()
        call = getattr(report, "call", None)
        if report.failed and call and call.excinfo and (reason := gaps.behind(call.excinfo.value)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: {reason}")
            reasons.append(reason)
        add_results(report, self.engine.unchecked_on_device(collector.nodeid, reasons))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        reasons = gaps.take()
        if call.when == "setup" and _NEEDS_HARDWARE in item.stash:
            reasons.append(item.stash[_NEEDS_HARDWARE])
        has_finding = bool(failing(results_of(report)))
        if report.failed and call.excinfo:
            if reason := gaps.behind(call.excinfo.value):
                reasons.append(reason)
            reason = reason or gap_that_stopped_a_child(results_of(report))
            if reason and not has_finding:
                skip(report, item, reason)
            elif (
                not isinstance(report.longrepr, str)
                and Test(item.nodeid, item, self.engine.run.sources).runs_code
            ):
                hint = _REAL_TOO if mixing.is_refusal(call.excinfo.value) else _WHERE_IT_RAN
                append_to_failure(report, "\n".join([hint, *dict.fromkeys(reasons)]))
        add_results(report, self.engine.unchecked_on_device(item.nodeid, reasons))
        return report

    def _reason_for_hardware(self, item: pytest.Item) -> str | None:
        if marker := item.get_closest_marker(REAL_GPU_MARKER):
            given = marker.kwargs.get("reason") or next(iter(marker.args), "")
            return f"needs a real GPU: {given}" if given else "needs a real GPU"
        for line in self.engine.run[REAL_GPU]:
            pattern, _, given = (part.strip() for part in line.partition(" #"))
            if matches_nodeid(pattern, item.nodeid):
                return f"needs a real GPU: {given or pattern}"
        return None
