"""Drives the checks of one process, and keeps their faults away from the code under test."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Protocol, TypeVar

from pytest_gpucheck.api.check import CannotStart, Check, Phase, Run, Test, describe_fault
from pytest_gpucheck.api.findings import Count, Deferred, Finding, Result, Rule, Unchecked, encode
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.policy.policy import Policy
from pytest_gpucheck.reporting import manual
from pytest_gpucheck.settings.settings import CHECKS, ENABLED, BadSetting, unknown_name

AnyCheck = TypeVar("AnyCheck", bound=Check)
# The xdist controller collects nothing, so it does not load the conftests of subfolders.
_UNKNOWN_AT_THE_END = "the process that reports does not know this check: register it in the root conftest.py"


def is_selected(check: type[Check], listed: Sequence[str]) -> bool:
    """A list of only `+name` and `-name` changes the default; any other starts from nothing."""
    selected = check.on_by_default and all(entry[0] in "+-" for entry in listed)
    for entry in listed:
        name = entry.lstrip("+-")
        if name in (check.name, "all") or (name == "default" and check.on_by_default):
            selected = not entry.startswith("-")
    return selected


class Companion(Protocol):
    """Follows an engine's tests, and brings results that its checks did not yield: those of children."""

    def start(self) -> None: ...
    def begin_test(self) -> None: ...
    def after_phase(self, test: Test, phase: Phase, own: list[Result]) -> list[Result]: ...
    def end(self) -> list[Result]: ...
    def stop(self) -> None: ...


class Engine:
    running: ClassVar[set[Engine]] = set()  # Those that have started a check: checks patch global state.

    def __init__(self, run: Run) -> None:
        self.run = run
        self.checks: dict[str, Check] = {}
        self.rules: dict[str, Rule] = {}
        self.active: list[Check] = []  # Those that are watching the current test.
        self.companions: list[Companion] = []
        self._started: dict[str, str] = {}  # By name: why it failed to start, or "".

    def add(self, check_classes: Iterable[type[Check]]) -> None:
        for cls in check_classes:
            if type(self.checks.get(cls.name)) is cls:
                continue
            if cls.name in self.checks:
                raise BadSetting(f"two checks are named '{cls.name}'.")
            self.checks[cls.name] = cls(self.run, self.run[ENABLED] and is_selected(cls, self.run[CHECKS]))
            for rule in cls.rules:
                if rule.name in self.rules:
                    raise BadSetting(f"two checks have a rule named '{rule.name}'.")
                built_in = cls.__module__.startswith("pytest_gpucheck.")
                pointer = manual.pointer(cls.name, rule.name) if built_in else rule.help
                self.rules[rule.name] = replace(rule, help=pointer, check=cls.name)

    def get(self, cls: type[AnyCheck]) -> AnyCheck:
        check = self.checks[cls.name]
        assert isinstance(check, cls)
        return check

    @property
    def selected(self) -> list[Check]:
        return [check for check in self.checks.values() if check.selected]

    def policy(self, updating: bool = False) -> Policy:
        return Policy(self.run, self.rules, self.checks, updating)

    def refuse_unknown_checks(self) -> None:
        for entry in self.run[CHECKS]:
            if (name := entry.lstrip("+-")) not in ("all", "default", *self.checks):
                raise BadSetting(f"{CHECKS.option}: {unknown_name('check', name, [*self.checks, 'all'])}")

    def start_selected(self) -> None:
        for check in self.selected:
            if reason := self._start(check):
                raise CannotStart(
                    f"the {check.name} check cannot start: {reason}\n"
                    f"To run the other checks alone, pass {CHECKS.option}=-{check.name}"
                )
        for companion in self.companions:
            companion.start()

    def begin_test(self, test: Test, only: Sequence[Check] | None = None) -> None:
        """With `only`, here and in `after_phase`, the companions are left out too."""
        feed.end_test(self.active)  # Ctrl-C can cost a test its teardown.
        self.active = []
        for check in list(self.checks.values() if only is None else only):
            is_wanted = check.confirms or self.run.confirming is None
            if is_wanted and self.run.guarded(check, check.applies_to, test):
                self.run.guarded(check, self._activate, check, test)
        feed.begin_test(self.active)
        for companion in self.companions if only is None else ():
            companion.begin_test()

    def join_test(self, check: Check, test: Test) -> None:
        """For a check that a fixture asks for, once the test has begun."""
        if check not in self.active:
            self._activate(check, test)
            feed.begin_test([check])

    def after_phase(self, test: Test, phase: Phase, only: Sequence[Check] | None = None) -> list[Result]:
        checks = self.active if only is None else only
        feed.flush(checks)
        results: list[Result] = []
        for check in checks:
            results += self._gather(check, test.nodeid, check.after_phase, test, phase)
        if phase == "teardown":
            feed.end_test(checks)
        results += [replace(entry, nodeid=test.nodeid) for entry in self.run.take_unchecked()]
        for companion in self.companions if only is None else ():
            results += companion.after_phase(test, phase, results)
        return [self._enforce(one, test) if isinstance(one, Finding) else one for one in results]

    def unchecked_on_device(self, nodeid: str, reasons: Iterable[str]) -> list[Result]:
        # With a device given by hand, the selected checks may all be ones that need none.
        checks = [check for check in self.selected if check.needs_device] or self.selected
        return [Unchecked(why, check.name, nodeid) for why in dict.fromkeys(reasons) for check in checks]

    def end_companions(self) -> list[Result]:
        """After the last test."""
        return [result for companion in self.companions for result in companion.end()]

    def finish(self, deferred: Sequence[Deferred], interrupted: bool) -> list[Result]:
        results: list[Result] = [
            Unchecked(_UNKNOWN_AT_THE_END, work.check, work.nodeid)
            for work in deferred
            if work.check not in self.checks
        ]
        for check in self.checks.values():
            own = [work for work in deferred if work.check == check.name]
            if not (own or check.selected):
                continue
            for result in self._gather(check, "", check.finish, own, interrupted):
                if isinstance(result, Unchecked) and not result.nodeid and own:
                    # A fault here may have cost the verdict of any test that was waiting for one.
                    results += [replace(result, nodeid=nodeid) for nodeid in {work.nodeid for work in own}]
                else:
                    results.append(result)
        return results

    def phrases(self, counts: Mapping[str, Mapping[str, int]]) -> list[str]:
        """What the checks have to say in the summary."""
        phrases = []
        for name, check in self.checks.items():
            if check.selected or name in counts:
                try:
                    phrase = check.summarize(Counter(counts.get(name, {})))
                except Exception as error:
                    phrase = describe_fault(check.name, error)
                phrases += [f"{name}: {phrase}"] if phrase else []
        return phrases

    def stop(self) -> None:
        self.running.discard(self)
        feed.end_test(self.active)
        for companion in self.companions:
            companion.stop()
        while self._started:
            name, failure = self._started.popitem()
            if not failure:
                with contextlib.suppress(Exception):  # Every verdict is already in.
                    self.checks[name].stop()
            with contextlib.suppress(Exception):
                feed.unsubscribe(self.checks[name])

    def _activate(self, check: Check, test: Test) -> None:
        if reason := self._start(check):
            raise CannotStart(reason)
        check.begin_test(test)
        self.active.append(check)

    def _enforce(self, finding: Finding, test: Test) -> Finding:
        marker = self.checks[finding.check].enforcing_marker if finding.check in self.checks else ""
        return (
            replace(finding, enforced=True, severity="error") if marker and test.markers(marker) else finding
        )

    def _start(self, check: Check) -> str:
        if check.name not in self._started:
            try:
                check.start()
                self._started[check.name] = ""
                self.running.add(self)
            except Exception as error:
                self._started[check.name] = describe_fault(check.name, error)
        return self._started[check.name]

    def _gather(
        self, check: Check, nodeid: str, method: Callable[..., Iterable[Result]], *arguments: object
    ) -> list[Result]:
        results: list[Result] = []
        try:
            for result in method(*arguments):
                results.append(self._label(result, check, nodeid))
        except Exception as error:
            results.append(Unchecked(describe_fault(check.name, error), check.name, nodeid))
        return results

    def _label(self, result: Result, check: Check, nodeid: str) -> Result:
        if isinstance(result, Count):
            result = replace(result, check=result.check or check.name)
        else:
            result = replace(result, check=result.check or check.name, nodeid=result.nodeid or nodeid)
        if isinstance(result, Finding):
            rule = self.rules[result.rule]
            result = replace(result, severity="error" if result.enforced else rule.severity, help=rule.help)
        json.dumps(encode(result))  # What cannot be sent is the check's fault now, not a crash later.
        return result
