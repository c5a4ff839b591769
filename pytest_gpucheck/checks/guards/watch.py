"""Turns the graphs that one test compiles into work for the end of the run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import CodeType

from pytest_gpucheck.api.findings import Count, Deferred, Evidence, Finding, Location, Result, Unchecked
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.checks.guards import once
from pytest_gpucheck.checks.guards.explain import RECOMPILE
from pytest_gpucheck.checks.guards.graphs import Graph
from pytest_gpucheck.checks.guards.obligation import as_user_writes
from pytest_gpucheck.checks.guards.terms import Unsupported

_MOST_INPUTS_NAMED = 8


def soundness_work(graph: Graph) -> Iterator[Result]:
    if graph.unchecked:
        yield Unchecked(graph.unchecked)
    if graph.obligation:
        yield Deferred(graph.obligation.to_json())
    else:
        yield Count("undecided" if graph.unchecked else "static")
    if graph.from_cache:
        yield Unchecked(
            "the backend loaded a dynamic graph from its cache, so its own decisions were not seen "
            "(TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 shows them)"
        )


class ClaimWatch:
    """Holds a test's `gpucheck_compiles_once` markers against the first function that takes their inputs."""

    def __init__(self, claims: Sequence[once.Claim], sources: Sources, test: Location) -> None:
        self._claims = claims
        self._sources = sources
        self._test = test
        self._code: CodeType | None = None
        self._inputs_seen: dict[str, None] = {}
        self._others: list[Location] = []

    def compiled(self, graph: Graph) -> Iterator[Result]:
        inputs = graph.inputs()
        stack = self._sources.stack(graph.stack) or (self._test,)
        names = (as_user_writes(found.source) for found in inputs)
        self._inputs_seen.update(dict.fromkeys(name for name in names if not name.startswith("self.")))
        try:
            varied = once.match(self._claims, inputs) if self._code in (None, graph.code) else []
            if varied:
                self._code = graph.code
                yield self._work(varied, graph, stack)
            elif any(found.is_tensor for found in inputs):
                self._others.append(stack[0])
        except once.BadClaim as error:
            self._code = graph.code
            yield self._unmet(str(error), "correct the marker.")
        except Unsupported as error:
            yield Unchecked(f"{once.MARKER}: unsupported: {error}")

    def ended(self) -> Iterator[Result]:
        if self._code is None and not self._inputs_seen:
            yield self._unmet(
                "the test compiled nothing", "call a function made by torch.compile in the test."
            )
        elif self._code is None:
            names = ", ".join(dict.fromkeys(name for claim in self._claims for name in claim.inputs))
            seen = ", ".join(list(self._inputs_seen)[:_MOST_INPUTS_NAMED])
            yield self._unmet(f"no compiled function uses {names}", f"name inputs among: {seen}.")
        elif self._others:
            yield Unchecked(
                f"{once.MARKER} covers one graph, and another was compiled at {self._others[0]} "
                "(fullgraph=True shows a graph break)"
            )

    def _work(self, varied: Sequence[once.Varied], graph: Graph, stack: tuple[Location, ...]) -> Result:
        if graph.unchecked and not graph.obligation:
            return Unchecked(graph.unchecked)
        dynamic = graph.obligation.names if graph.obligation else []
        if static := next((one for one in varied if one.source not in dynamic), None):
            return _static(static, stack)
        assert graph.obligation
        return Deferred(once.obligation_of(varied, graph.obligation).to_json())

    def _unmet(self, problem: str, fix: str) -> Finding:
        return Finding(RECOMPILE, f"{once.MARKER} cannot hold: {problem}", self._test, fix=fix, enforced=True)


def _static(varied: once.Varied, stack: tuple[Location, ...]) -> Finding:
    name, lowest = as_user_writes(varied.source), varied.claim.lowest
    other = lowest + (lowest == varied.traced)
    fix = "pass dynamic=True to torch.compile"
    if varied.dim is not None:
        tensor = as_user_writes(varied.input.source)
        fix += f", or call torch._dynamo.mark_dynamic({tensor}, {varied.dim}) before the first call"
    why = "torch.compile takes the first call's sizes for constants, unless it is told otherwise."
    if varied.dim is not None and varied.traced < 2:
        why, fix = "torch compiles sizes 0 and 1 apart from all others.", "trace with a size of 2 or more"
    return Finding(
        RECOMPILE,
        f"{stack[0]} is compiled for {name} = {varied.traced} alone, so {name} = {other} would compile "
        f"again; expected one graph for {varied}",
        stack[0],
        (Evidence("The compiled function", stack),),
        why=why,
        fix=f"{fix}.",
        details={"counterexample": {name: other}},
        enforced=True,
    )
