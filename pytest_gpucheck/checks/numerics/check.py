"""The numerics check: around a test, a screen for births and a watcher for watchpoints and dumps."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import CannotStart, Check, Phase, Run, Test
from pytest_gpucheck.api.findings import Count, Location, Result, Rule, Unchecked
from pytest_gpucheck.api.probes import Probe
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.checks.numerics import options
from pytest_gpucheck.instrument.versions import import_torch
from pytest_gpucheck.settings.settings import ENABLED

if TYPE_CHECKING:
    import pytest

    from pytest_gpucheck.checks.numerics.births.screen import Screen
    from pytest_gpucheck.checks.numerics.watch.dump_writer import DumpWriter
    from pytest_gpucheck.checks.numerics.watch.live import Watcher
    from pytest_gpucheck.checks.numerics.watch.watchpoint import Watchpoint


class Numerics(Check):
    name = "numerics"
    rules = (
        Rule("nan", "A call makes NaN from inputs that hold none."),
        Rule("overflow", "A call makes infinity from finite inputs."),
        Rule("watchpoint", "A watched tensor meets its condition."),
    )
    on_by_default = False
    outside_pytest = True

    def __init__(self, run: Run, selected: bool) -> None:
        super().__init__(run, selected)
        self.calls: list[pytest.CallInfo[None]] = []  # The test's phases, which tell how it failed.
        self.in_test = False
        self._test = Test("")
        self._screen: Screen | None = None
        self._screening = False
        self._watcher: Watcher | None = None
        self._dump: DumpWriter | None = None
        self._during_test = contextlib.ExitStack()

    @property
    def dump_folder(self) -> Path | None:
        config = self.run.config
        is_option = bool(config and getattr(config.option, options.DUMP.key, None))
        if not self.run[options.DUMP] or not (is_option or self.run[ENABLED]):
            return None
        return Path(self.run[options.DUMP])

    def applies_to(self, test: Test) -> bool:
        return self.selected or bool(self.dump_folder or test.markers(options.MARKER))

    def start(self) -> None:
        import_torch()
        if self.selected:
            self._start_screen()

    def begin_test(self, test: Test) -> None:
        self._end_test()
        self._test = test
        if self.selected:
            self._screen_test()
        if folder := self.dump_folder:
            from pytest_gpucheck.checks.numerics.watch.dump_writer import DumpWriter
            from pytest_gpucheck.checks.numerics.watch.targets import Target

            self.prepare_dump()
            self._dump = DumpWriter(
                folder, [*map(Target.parse, self.run[options.DUMP_ONLY])], _name_in_dump(test)
            )
            self.watcher()
        for line in self.run[options.WATCH] if self.selected else ():
            self.add(options.from_line(line), location=self._line_of_test(), ini_line=line)
        self.in_test = True

    def prepare_dump(self) -> None:
        if folder := self.dump_folder:
            from pytest_gpucheck.checks.numerics.watch import dump_writer, layout

            try:
                dump_writer.prepare(folder)
            except (layout.BadDump, OSError) as error:
                raise CannotStart(f"{options.DUMP.option}: {error}") from None

    def add_markers(self) -> None:
        for marker in reversed(self._test.markers(options.MARKER)):
            watchpoint, how = options.from_marker(marker)
            self.add(watchpoint, location=self._line_of_test(watchpoint), **how)

    def watcher(self) -> Watcher:
        if not self._watcher:
            from pytest_gpucheck.checks.numerics.watch.live import Watcher

            self._watcher = Watcher(self, self._test.nodeid, self._dump)
            self._during_test.callback(self._watcher.close)
            self._connect()
        return self._watcher

    def add(
        self,
        watchpoint: Watchpoint,
        *,
        module: object = None,
        fail: bool = True,
        id: int | None = None,
        location: Location | None = None,
        ini_line: str = "",
    ) -> None:
        if watchpoint.condition.name == "is_overflow" and not self._screening:
            self._screen_test()
        location = location or (*self.run.sources.user_stack(), self._line_of_test())[0]
        from pytest_gpucheck.checks.numerics.watch.report import Watch

        self.watcher().add(Watch(watchpoint, location, fail, ini_line), id, module)

    def close_watcher(self) -> list[str]:
        """At the end of the test's function. Returns what is wrong with its own patterns."""
        if not self._watcher:
            return []
        self._watcher.close()
        return [text for watch in self._watcher.watches if not watch.ini_line for text in watch.unmatched]

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        if phase == "setup":  # A later repair or inspection may still excuse a birth.
            return
        goes_on = phase == "call" and not test.item  # A child is asked again and again.
        try:
            if self._watcher:
                yield from self._watch_results(self._watcher, goes_on)
            if self._screen and self._screening and self.selected:
                yield from self._screen.take_results(self._errors())
        finally:
            if not goes_on:
                self._watcher = self._dump = None
            if phase == "teardown":
                self._end_test()

    def summarize(self, counts: Mapping[str, int]) -> str:
        phrases = []
        if counts.get("readings"):
            phrases.append(f"{counted(counts['readings'], 'watched value')} judged")
        if folder := self.dump_folder:
            phrases.append(
                f"{counted(counts.get('dumped', 0), 'tensor')} dumped to {self.run.sources.relative(folder)}"
            )
        if self.selected:
            phrases += [
                f"no test had a tensor for '{line}'"
                for line in self.run[options.WATCH]
                if not counts.get(line)
            ]
        return "; ".join(phrases)

    def build(self) -> None:
        from pytest_gpucheck.checks.numerics.births import native

        native.module()

    def probes(self) -> Iterator[Probe]:
        def try_screen() -> None:
            import_torch()
            self._start_screen().close()  # It tests itself.

        yield Probe("the screen sees a NaN being born", try_screen)

    def stop(self) -> None:
        self._end_test()
        if self._screen:
            self._screen.close()
        self._screen = None

    def _start_screen(self) -> Screen:
        if not self._screen:
            from pytest_gpucheck.checks.numerics.births.screen import Screen

            self._screen = Screen(self)
        return self._screen

    def _screen_test(self) -> None:
        self._during_test.enter_context(self._start_screen().watching(self._line_of_test))
        self._screening = True
        self._connect()

    def _connect(self) -> None:
        if self._watcher and self._screen and self._screening:
            self._watcher.unscreened, self._watcher.overflowed = self._screen.paused, self._screen.overflowed

    def _end_test(self) -> None:
        self.in_test = False
        self._during_test.close()
        self._screening, self._watcher, self._dump, self.calls = False, None, None, []

    def _errors(self) -> list[BaseException]:
        return [call.excinfo.value for call in self.calls if call.excinfo]

    def _watch_results(self, watcher: Watcher, goes_on: bool) -> Iterator[Result]:
        if not goes_on:
            watcher.close()
        for watch in watcher.watches:
            yield from watch.results()
            yield Count("readings", watch.watchpoint.readings)
            if watch.ini_line and watch.watchpoint.readings:
                yield Count(watch.ini_line)
            if goes_on:
                watch.watchpoint.hits, watch.watchpoint.readings = [], 0
        if self._dump:
            yield Count("dumped", self._dump.written)
            self._dump.written = 0
        yield from map(Unchecked, sorted(watcher.problems))

    def _line_of_test(self, marked_with: Watchpoint | None = None) -> Location:
        """Where the test starts, or else the line of its decorator that sets the watchpoint."""
        first = self._test.location
        if marked_with and self._test.item:
            head = (self.run.sources.locate(first.path, first.line + n, first.function) for n in range(50))
            for location in itertools.takewhile(lambda at: "def " not in at.source, head):
                if (
                    str(marked_with.targets[0]) in location.source
                    and marked_with.condition.name in location.source
                ):
                    return location
        return first


def _name_in_dump(test: Test) -> str:
    """The child processes of different tests must not share a folder."""
    parent = "" if test.item else os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    return f"{parent} ({test.nodeid})" if parent else test.nodeid
