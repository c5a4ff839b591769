"""The `guards` check. All else is imported when something is compiled."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Run, Test
from pytest_gpucheck.api.files import BadFile, read_versioned, write_atomically
from pytest_gpucheck.api.findings import Deferred, Result, Rule, Unchecked
from pytest_gpucheck.api.probes import Probe, require
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.checks.guards.options import MARKER, SECONDS, TOTAL_SECONDS

if TYPE_CHECKING:
    import pytest

    from pytest_gpucheck.checks.guards.graphs import Graph
    from pytest_gpucheck.checks.guards.once import Claim
    from pytest_gpucheck.checks.guards.watch import ClaimWatch


class GuardsCheck(Check):
    name = "guards"
    rules = (
        Rule("unsound-guard", "Compiled code is reused at a size for which it was not traced."),
        Rule("recompile", f"A function marked {MARKER} compiles again within the stated range."),
    )
    outside_pytest = True

    def __init__(self, run: Run, selected: bool) -> None:
        super().__init__(run, selected)
        self.ran_to_its_end = False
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
        self._in_test, self.ran_to_its_end = True, False
        if test.item:
            self._pending += self._from_imports.pop(test.item.path, ())
        if test.item and test.markers(MARKER):
            from pytest_gpucheck.checks.guards.once import BadClaim
            from pytest_gpucheck.checks.guards.watch import ClaimWatch

            with contextlib.suppress(BadClaim):  # `pytest_runtest_setup` reports it.
                self._claims = ClaimWatch(claims_of(test.item), self.run.sources, test.location)
            if dynamo := sys.modules.get("torch._dynamo"):
                dynamo.reset()  # Or the verdict would depend on what earlier tests compiled.

    def after_phase(self, test: Test, phase: Phase) -> Iterable[Result]:
        results, self._pending = self._pending, []
        if phase == "call" and self._recorder.broken:
            results.append(Unchecked(self._recorder.broken))
        elif phase == "call" and self._claims and self.ran_to_its_end:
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

            verdicts = Verdicts(self._load_verdicts(), self.run[SECONDS], self.run[TOTAL_SECONDS])
            try:
                yield from prove_all(deferred, verdicts, self.run.sources)
            finally:
                verdicts.close()
                with contextlib.suppress(OSError):
                    if path := self._cache_file():
                        write_atomically(path, json.dumps({"version": 1, "stored": verdicts.to_store()}))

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
        return "; ".join(parts) or "no graph to prove"

    def probes(self) -> Iterator[Probe]:
        yield Probe("Z3 proves and refutes", _try_z3, "Run: pip install --force-reinstall z3-solver")

    def _cache_file(self) -> Path | None:
        cache = getattr(self.run.config, "cache", None)
        return cache.mkdir("gpucheck") / "guards.json" if cache else None

    def _load_verdicts(self) -> object:
        """A file that is missing, damaged or too large only costs the proofs again."""
        with contextlib.suppress(BadFile, OSError):
            return (path := self._cache_file()) and read_versioned(path, "cache", 1).get("stored")
        return None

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


def claims_of(item: pytest.Item) -> list[Claim]:
    from pytest_gpucheck.checks.guards.once import Claim

    return [Claim.of(marker.args, marker.kwargs) for marker in item.iter_markers(MARKER)]


def _try_z3() -> None:
    import z3

    size, solver = z3.Int("size"), z3.Solver()
    solver.add(size >= 2, size % 2 == 1, size < 4)
    require(solver.check() == z3.sat and solver.model()[size] == 3, "it finds no odd number between 2 and 4")
    solver.add(size != 3)
    require(solver.check() == z3.unsat, "it finds a second odd number between 2 and 4")
