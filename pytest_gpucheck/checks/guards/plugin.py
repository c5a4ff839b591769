"""The `guards` check. It loads in every pytest run, so all else is imported when something is compiled."""

from __future__ import annotations

import contextlib
import fnmatch
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_gpucheck.api.check import Check, Phase, Run, Test
from pytest_gpucheck.api.findings import Deferred, Result, Rule, Unchecked
from pytest_gpucheck.reporting.text import counted
from pytest_gpucheck.settings.settings import Setting

if TYPE_CHECKING:
    from pytest_gpucheck.checks.guards.graphs import Graph
    from pytest_gpucheck.checks.guards.once import Claim
    from pytest_gpucheck.checks.guards.watch import ClaimWatch

MARKER = "gpucheck_compiles_once"
_SIGNATURE = f"{MARKER}(*inputs, dim=0, min=2, max)"
_CACHE_KEY = "gpucheck/guards"
_RAN_TO_ITS_END = pytest.StashKey[bool]()


def _seconds(value: float | str) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"expected a number of seconds above 0, not {value}.")
    return min(float(value), 1e5)  # Timers take no more.


SECONDS = Setting(
    "gpucheck_guards_seconds", "CPU seconds for proving one graph's guards.", 10.0, "float", clean=_seconds
)
TOTAL_SECONDS = Setting(
    "gpucheck_guards_total_seconds",
    "Seconds for proving all guards of a run.",
    300.0,
    "float",
    clean=_seconds,
)


class GuardsCheck(Check):
    name = "guards"
    rules = (
        Rule("unsound-guard", "Compiled code is reused at a size for which it was not traced"),
        Rule("recompile", f"A function marked {MARKER} compiles again within the stated range"),
    )
    settings = (SECONDS, TOTAL_SECONDS)
    markers = (
        f"{_SIGNATURE}: prove that one compiled graph serves every size of these inputs in the range.",
    )

    def __init__(self, run: Run, selected: bool) -> None:
        super().__init__(run, selected)
        self._in_test = False
        self._claims: ClaimWatch | None = None
        self._pending: list[Result] = []
        self._from_imports: defaultdict[Path, list[Result]] = defaultdict(list)  # By test module.

    def applies_to(self, test: Test) -> bool:
        return self.selected or bool(test.markers(MARKER))

    def start(self) -> None:
        from pytest_gpucheck.checks.guards.recording.recorder import Recorder

        self._recorder = Recorder(self._compiled, self._missed)
        self._recorder.start()

    def stop(self) -> None:
        self._recorder.stop()

    def begin_test(self, test: Test) -> None:
        self._in_test = True
        if test.item:
            self._pending += self._from_imports.pop(test.item.path, ())
        if test.item and test.markers(MARKER):
            from pytest_gpucheck.checks.guards.once import BadClaim
            from pytest_gpucheck.checks.guards.watch import ClaimWatch

            path, line, name = test.item.reportinfo()
            with contextlib.suppress(BadClaim):  # `pytest_runtest_setup` reports it.
                location = self.run.sources.locate(Path(path), (line or 0) + 1, name)
                self._claims = ClaimWatch(_claims_of(test.item), self.run.sources, location)
            if dynamo := sys.modules.get("torch._dynamo"):
                dynamo.reset()  # Or the verdict would depend on what earlier tests compiled.

    def after_phase(self, test: Test, phase: Phase) -> Iterable[Result]:
        results, self._pending = self._pending, []
        if phase == "call" and self._recorder.broken:
            results.append(Unchecked(self._recorder.broken))
        elif phase == "call" and self._claims and test.item and test.item.stash.get(_RAN_TO_ITS_END, False):
            results += self._claims.ended()
        if phase == "teardown":
            self._in_test, self._claims = False, None
        return results

    def finish(self, deferred: Sequence[Deferred], interrupted: bool) -> Iterator[Result]:
        if interrupted:
            for work in deferred:
                yield Unchecked("the run was interrupted before its guards were proved", nodeid=work.nodeid)
        elif deferred:
            from pytest_gpucheck.checks.guards.finish import prove_all
            from pytest_gpucheck.checks.guards.proving.verdicts import Verdicts

            cache = getattr(self.run.config, "cache", None)
            verdicts = Verdicts(
                cache and cache.get(_CACHE_KEY, None), self.run[SECONDS], self.run[TOTAL_SECONDS]
            )
            try:
                yield from prove_all(deferred, verdicts, self.run.sources)
            finally:
                verdicts.close()
                if cache:
                    cache.set(_CACHE_KEY, verdicts.to_store())

    def summarize(self, counts: Mapping[str, int]) -> str:
        number, parts = Counter(counts), []
        if graphs := sum(number[outcome] for outcome in ("proved", "unsound", "undecided")):
            verdicts = ", ".join(
                f"{number[outcome]} {outcome}" for outcome in ("proved", "unsound", "undecided")
            )
            parts.append(f"{counted(graphs, 'dynamic graph')}: {verdicts}")
        if number["static"]:
            parts.append(f"{counted(number['static'], 'static graph')}, with nothing to prove")
        if number["claims proved"]:
            parts.append(f"{counted(number['claims proved'], 'graph')} proved to serve a marked range")
        if number["recalled"]:
            parts.append(f"{counted(number['recalled'], 'verdict')} from pytest's cache")
        if number["loaded"]:
            parts.append(
                f"the backend's own decisions were not seen for {counted(number['loaded'], 'graph')} that it "
                "loaded from its cache (TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 shows them)"
            )
        return "; ".join(parts) or "no graph to prove"

    def _compiled(self, graph: Graph) -> None:
        from pytest_gpucheck.checks.guards.watch import soundness_work

        if self.selected:
            self._results_for(graph).extend(soundness_work(graph))
        if self._claims and graph.kind == "compile":
            self._pending += self._claims.compiled(graph)

    def _results_for(self, graph: Graph) -> list[Result]:
        """What a test module compiles on import goes to its first test; all else, to the current or next."""
        if not self._in_test and self.run.config and graph.importer:
            path = Path(graph.importer)
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in self.run.config.getini("python_files")):
                return self._from_imports[path]
        return self._pending

    def _missed(self, reason: str) -> None:
        if (self.selected or self._claims) and Unchecked(reason) not in self._pending:
            self._pending.append(Unchecked(reason))


def _claims_of(item: pytest.Item) -> list[Claim]:
    from pytest_gpucheck.checks.guards.once import Claim

    return [Claim.of(marker.args, marker.kwargs) for marker in item.iter_markers(MARKER)]


def pytest_gpucheck_checks() -> list[type[Check]]:
    return [GuardsCheck]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(MARKER):
        from pytest_gpucheck.checks.guards.once import BadClaim

        try:
            _claims_of(item)
        except BadClaim as error:
            raise pytest.fail.Exception(f"{_SIGNATURE}: {error}.", pytrace=False) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """A marked test that skips or fails before it compiles has not broken its claim."""
    __tracebackhide__ = True
    result = yield
    if item.get_closest_marker(MARKER):
        item.stash[_RAN_TO_ITS_END] = True
    return result
