"""Checks code that runs outside pytest: a script, a `with` block, or a test's child process."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.check import CannotStart, Run, Test
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.api.findings import Deferred, Finding, Result, Unchecked
from pytest_gpucheck.device import gaps, selection
from pytest_gpucheck.engine import confirming, registry
from pytest_gpucheck.engine.children import child
from pytest_gpucheck.engine.children.parent import follow_children
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.policy.policy import Judge, Policy
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.policy.upkeep import Extent, review
from pytest_gpucheck.reporting import terminal
from pytest_gpucheck.settings.settings import (
    CHECKS,
    ENABLED,
    STRICT,
    BadSetting,
    normal_key,
    read_project,
    unknown_name,
)


@contextlib.contextmanager
def running_engine(run: Run, script: str = "") -> Iterator[Engine]:
    """The device and the selected built-in checks, started. `script` names the child to check."""
    engine = Engine(run)
    follow_children(engine, script)
    try:
        engine.add(registry.check_classes())
        needed = any(check.needs_device for check in engine.selected)
        engine.run.device = selection.open_device(engine.run, needed)
        engine.start_selected()
        yield engine
    finally:
        engine.stop()


@contextlib.contextmanager
def watching(engine: Engine, nodeid: str) -> Iterator[list[Result]]:
    """Runs the block as one test. However it ends, the list then holds what the checks yielded, unjudged."""
    test = Test(nodeid)
    engine.begin_test(test)
    results = engine.after_phase(test, "setup")
    try:
        yield results
    finally:
        results += engine.after_phase(test, "call")
        results += engine.after_phase(test, "teardown") + engine.end_companions()
        results += engine.unchecked_on_device(nodeid, gaps.take())


def read_settings(folder: Path, given: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """The root directory and the settings of the project around `folder`; `given` overrides them, by key."""
    known = {setting.key: setting for setting in registry.settings_of_checking()}
    root, values, _ = read_project(folder, known.values(), fallback=folder)
    checks = values.get(CHECKS.key, CHECKS.default)
    named: set[str] = set()
    for name, value in given.items():
        key = "gpucheck_" + normal_key(name).removeprefix("gpucheck_")
        if key not in known:
            short = [key.removeprefix("gpucheck_") for key in known if key != ENABLED.key]
            raise BadSetting(unknown_name("setting", key.removeprefix("gpucheck_"), short))
        values[key] = known[key].parse(value, folder, name)
        if key == CHECKS.key:
            named = {entry.lstrip("+") for entry in values[key]}
            checks = checks + values[key] if all(entry[0] in "+-" for entry in values[key]) else values[key]
        _refuse_unknown_names(Run(root, {key: values[key]}))
    for_tests = {check.name for check in registry.check_classes() if not check.outside_pytest} - named
    return root, {
        **values,
        CHECKS.key: checks + [f"-{name}" for name in sorted(for_tests)],
        ENABLED.key: True,
    }


def _refuse_unknown_names(run: Run) -> None:
    """Not for the ini file's settings, which may name the checks and rules of a conftest."""
    engine = Engine(run)
    engine.add(registry.check_classes())
    engine.refuse_unknown_checks()
    engine.policy().refuse_unknown_rules()


@dataclass
class Verdict:
    results: Results = field(default_factory=Results)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.results.errors or self.problems)

    def text(self, unit: str) -> str:
        names = {finding.nodeid for finding in self.results.findings}
        lines = terminal.summary(self.results, self.notes, self.problems, in_full=names, unit=unit)
        return "\n".join(text for text, _ in lines)


@contextlib.contextmanager
def judged(
    engine: Engine,
    policy: Policy,
    name: str,
    verdict: Verdict,
    arguments: list[str],
    run_again: Callable[[], confirming.Outcome] | None = None,
) -> Iterator[None]:
    """Checks the block under the project's policy, and fills `verdict` in however it ends."""
    finished = interrupted = False
    found: list[Result] = []
    process = os.getpid()
    try:
        with watching(engine, name) as found:
            try:
                yield
                finished = True
            except SystemExit as stop:
                finished = not stop.code
                raise
            except KeyboardInterrupt:
                interrupted = True
                raise
    finally:
        if os.getpid() == process:  # A forked child leaves through here too.
            found += engine.finish([work for work in found if isinstance(work, Deferred)], interrupted)
            checks = [check.name for check in engine.active]
            for check in engine.selected:
                if not check.outside_pytest:
                    found.append(
                        Unchecked(f"the {check.name} check runs only under pytest", check.name, name)
                    )
            if not finished:
                found += [Unchecked("it stopped before its end", check, name) for check in checks]
            device = selection.describe_device(engine.run)
            found = Judge(policy).apply(found)
            confirmed: list[Finding] = []
            if run_again and not interrupted:
                wanted = confirming.wanting_witness(engine, found)
                with contextlib.suppress(KeyboardInterrupt):
                    confirmed += confirming.confirm(engine, wanted, run_again, finished, "script")
            found = confirming.with_witnesses(engine, found, confirmed)
            results = verdict.results = Results.of(device, [name] if checks else [], found)
            results.rules = engine.rules
            verdict.notes, verdict.problems = review(
                policy, results, Extent({name: checks}, arguments=arguments)
            )
            verdict.notes[:0] = engine.phrases(results.counts)
            results.unused = []  # The project's suppressions are there for its tests too.
            if engine.run[STRICT] and results.unchecked:
                verdict.problems.append("strict is set, and something went unchecked")
            elif engine.run[STRICT] and not checks:
                verdict.problems.append("strict is set, and no check is selected")


@dataclass
class Report:
    """What `checking` found. It is filled in when the block ends."""

    findings: list[Finding] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)


class ChecksFailed(AssertionError):
    """The block under `checking` has an error. The message is the report's text."""

    report: Report


@contextlib.contextmanager
def checking(*, fail: bool = True, **settings: Any) -> Iterator[Report]:
    """Checks the block. Enter it before anything touches the device.

    `settings` are ini keys without `gpucheck_`, and override the project's. An error raises `ChecksFailed`,
    unless `fail` is false or the block raises by itself; whatever else there is to say goes to stderr.
    """
    report, verdict = Report(), Verdict()
    caller = sys._getframe(2)
    with contextlib.ExitStack() as stack:
        try:
            root, values = read_settings(Path.cwd(), settings)
            for idle in [one for one in Engine.running if not (one.run[ENABLED] or one.active)]:
                idle.stop()  # A marker started its checks for an earlier test, and the next will again.
            if not (nested := bool(Engine.running) or child.is_script()):
                if child.is_awaited():
                    stack.callback(child.resume)
                engine = stack.enter_context(running_engine(Run(root, values)))
                policy = engine.policy()
                policy.read_baseline()
        except (BadSetting, BadFile) as error:
            raise CannotStart(str(error)) from None
        if nested:
            report.unchecked.append(Unchecked("gpucheck is already running, and reports this block itself"))
            yield report
            return
        name = f"{engine.run.sources.relative(caller.f_code.co_filename)}::{caller.f_code.co_name}"
        del caller
        raising = False
        try:
            with judged(engine, policy, name, verdict, sys.argv[1:]):
                yield report
            raising = fail and verdict.failed
        finally:
            results = verdict.results
            report.findings, report.silenced, report.unchecked = (
                results.findings,
                results.silenced,
                results.unchecked,
            )
            if not raising and (results.findings or results.unchecked):
                print(verdict.text("block"), file=sys.stderr)
        if raising:
            failure = ChecksFailed("\n" + verdict.text("block"))
            failure.report = report
            raise failure
