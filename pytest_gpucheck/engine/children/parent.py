"""Tells children what to check, and adds their results to those of the running test."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_gpucheck.api.check import Check, Phase, Test
from pytest_gpucheck.api.findings import Count, Finding, Result, Unchecked
from pytest_gpucheck.engine.children import child, journal, launching, lingering, names
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.policy.results import merged
from pytest_gpucheck.settings.settings import ENABLED

_STILL_RUNNING = "a child process was still running when the checks ended"


def follow_children(engine: Engine, script: str = "") -> None:
    """Call it before the device is opened. `script` is as in the plan."""
    if sys.platform == "linux":
        engine.companions.append(Children(engine, script))
        if engine.run[ENABLED]:
            child.resign()


class Children:
    def __init__(self, engine: Engine, script: str) -> None:
        self._engine, self._script = engine, script
        self._pid = os.getpid()
        self._resources = contextlib.ExitStack()
        self._folder: Path | None = None
        self._planned: list[Check] = []
        self._confirming: list[str] | None = None  # As planned.
        self._readers: dict[str, journal.Reader] = {}
        self._problem = ""
        self._test: Test | None = None  # The latest.
        self._launched: dict[int, str] = {}  # By pid: the test that started it.
        self._tallied: set[Count] = set()

    def start(self) -> None:
        """Children may be started before the first test, as a module is imported."""
        self._announce()

    def begin_test(self) -> None:
        self._tallied.clear()
        self._announce()

    def after_phase(self, test: Test, phase: Phase, own: list[Result]) -> list[Result]:
        checks = {check.name: check for check in self._engine.active if check in self._planned}
        self._test = test
        if self._problem:
            return [Unchecked(self._problem, name, test.nodeid) for name in checks]
        if not self._folder or os.getpid() != self._pid:
            return []
        results = self._collect(self._folder, test, checks)
        if phase == "teardown":
            results += self._tallied.difference(result for result in own if isinstance(result, Count))
            self._launched = {pid: by for pid, by in self._launched.items() if lingering.is_running(pid)}
        if phase == "teardown" and not self._engine.run[ENABLED]:  # A marker asked, for this test alone.
            results += self.end()
            self.stop()
        return results

    def end(self) -> list[Result]:
        """What the children have found since the last test, and which of them we leave at work."""
        if not (self._folder and self._test) or os.getpid() != self._pid:
            return []
        checks = {check.name: check for check in self._planned}
        for pid in lingering.started_with(f"{launching.VARIABLE}={self._folder}"):
            self._launched.setdefault(pid, self._test.nodeid)
        tests = {self._launched[pid] for pid in lingering.still_at_work(self._launched)}
        left = [Unchecked(_STILL_RUNNING, check, nodeid) for nodeid in tests for check in checks]
        return [*self._collect(self._folder, self._test, checks), *left]

    def stop(self) -> None:
        if os.getpid() != self._pid:  # In a fork, which reports to the same folder.
            return
        self._resources.close()
        self._folder, self._planned, self._readers, self._launched = None, [], {}, {}
        self._engine.run.shared_folder = None

    def _announce(self) -> None:
        engine, run = self._engine, self._engine.run
        wanted = [
            check
            for check in engine.checks.values()
            if check.outside_pytest and (check.selected or check in engine.active)
        ]
        needs_plan = not self._folder and run.device == "sim"  # Even with no check, a child needs the GPUs.
        is_planned = (wanted, run.confirming) == (self._planned, self._confirming)
        if os.getpid() != self._pid or (is_planned and not needs_plan):
            return
        classes = [f"{type(check).__module__}:{type(check).__name__}" for check in wanted]
        self._planned, self._confirming = wanted, run.confirming
        child.watch_forks(wanted)
        try:
            if not self._folder:
                child.resign()
                self._folder = journal.make_folder()
                run.shared_folder = self._folder / journal.SHARED
                run.shared_folder.mkdir()
                self._resources.callback(shutil.rmtree, self._folder, ignore_errors=True)
                self._resources.enter_context(child.descendants_report_to(self._folder))
            journal.Plan(
                str(run.root), dict(run.values), run.device, classes, self._pid, self._script, run.confirming
            ).write(self._folder)
        except OSError as error:
            self._problem = f"child processes cannot report, for want of a temporary folder: {error}"

    def _collect(self, folder: Path, test: Test, checks: dict[str, Check]) -> list[Result]:
        try:
            if not ((news := journal.news(folder)) or self._readers):
                return []
            results = list(self._adopt(self._read(news), test, checks)) if checks else []
            launched = [int(pid) for pid, _ in journal.take_notes(news, "launched")]
        except (OSError, ValueError) as error:
            reason = f"the results of child processes could not be read: {error!r}"
            return [Unchecked(reason, name, test.nodeid) for name in checks]
        for pid in (*launched, *(reader.pid for reader in self._readers.values())):
            self._launched.setdefault(pid, test.nodeid)
        return results

    def _read(self, news: list[Path]) -> dict[journal.Reader | None, list[Result]]:
        for path in journal.journals(news):
            if path.name not in self._readers:
                self._readers[path.name] = journal.Reader(path)
        found: dict[journal.Reader | None, list[Result]] = {
            None: [
                Unchecked(f"a child imported torch, but could not load gpucheck ({why})")
                for _, why in journal.take_notes(news, "stranger")
            ]
        }
        silent = journal.ask(self._readers.values())
        for key, reader in list(self._readers.items()):
            is_alive = reader.is_alive()  # Asked first: what a dead child has written is complete.
            found[reader] = reader.take()
            if reader in silent:
                found[reader].append(Unchecked("it is still running, and did not say what it has found"))
            if not is_alive:
                if not reader.ended_well:
                    found[reader].append(Unchecked("it was killed, or crashed, before its checks ended"))
                reader.remove()
                del self._readers[key]
        return found

    def _adopt(
        self, found: dict[journal.Reader | None, list[Result]], test: Test, checks: dict[str, Check]
    ) -> Iterator[Result]:
        findings: list[Finding] = []
        finders: defaultdict[object, list[str]] = defaultdict(list)
        for reader, results in sorted(found.items(), key=lambda item: item[0].name if item[0] else ""):
            name = reader.name if reader else ""
            for finding in merged(one for one in results if isinstance(one, Finding) and one.check in checks):
                findings.append(finding)
                finders[finding.cause].append(name)
            for result in results:
                if not isinstance(result, Finding):
                    yield from self._as_own(result, name, test, checks)
        for finding in merged(findings, repeated=True):
            if (processes := finders[finding.cause]) != [names.SCRIPT]:
                message = f"{finding.message}, in {names.listing(processes)}"
                finding = replace(
                    finding, message=message, details={**finding.details, "processes": processes}
                )
            yield replace(finding, nodeid=test.nodeid)

    def _as_own(self, result: Result, name: str, test: Test, checks: dict[str, Check]) -> Iterator[Result]:
        if result.check and result.check not in checks:
            return
        if isinstance(result, Unchecked):
            reason = f"{name}: {result.reason}" if name else result.reason
            yield from (
                Unchecked(reason, check, test.nodeid) for check in checks if result.check in ("", check)
            )
        elif not isinstance(result, Count):
            yield replace(result, nodeid=test.nodeid)
        elif not checks[result.check].needs_device:
            yield result
        else:  # These count tests, such as those that used the GPU, so a test adds one at most.
            self._tallied.add(result)
