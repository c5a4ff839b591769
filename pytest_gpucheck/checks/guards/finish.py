"""The end of the run: proves every obligation, and reports what was not proved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_gpucheck.api.findings import Count, Deferred, Location, Result, Unchecked
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.checks.guards import explain
from pytest_gpucheck.checks.guards.obligation import Obligation, Verdict
from pytest_gpucheck.checks.guards.proving.verdicts import Verdicts


def prove_all(deferred: Sequence[Deferred], verdicts: Verdicts, sources: Sources) -> Iterator[Result]:
    work = [(Obligation.from_json(entry.data), entry.nodeid) for entry in deferred]
    # Small ones first, so that most are done if the run's time gives out.
    for obligation, nodeid in sorted(work, key=lambda pair: (len(pair[0].problem.terms), pair[1])):
        verdict = verdicts.of(obligation.problem)
        if verdict.outcome == "unsound" and obligation.unread:
            verdict = Verdict("undecided", reason=f"unsupported: {obligation.unread}")
        prefix = "claims " if obligation.kind == "once" else ""
        yield Count(prefix + verdict.outcome)
        if verdict.outcome == "undecided":
            yield Unchecked(verdict.reason + _where(obligation, verdict, sources), nodeid=nodeid)
        elif verdict.outcome == "unsound":
            test = Location(nodeid.partition("::")[0], 1)
            example = explain.Counterexample(obligation, verdict.values or [], sources, test)
            if obligation.kind == "once":
                yield replace(explain.recompile(example), nodeid=nodeid)
            else:
                yield replace(
                    explain.unsound_guard(example, obligation.goals[verdict.goal or 0]), nodeid=nodeid
                )
    yield Count("recalled", verdicts.recalled)


def _where(obligation: Obligation, verdict: Verdict, sources: Sources) -> str:
    is_goal = verdict.goal is not None and obligation.kind != "once"
    stack = (
        obligation.stacks[obligation.goals[verdict.goal or 0].stack if is_goal else 0] or obligation.stacks[0]
    )
    return f", at {sources.locate(*stack[0])}" if stack else ""
