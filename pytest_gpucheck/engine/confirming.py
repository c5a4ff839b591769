"""Runs a test or a script again, so that its checks can show what harm their findings do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from pytest_gpucheck.api.findings import Finding, Result, Witness
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.policy.results import merged
from pytest_gpucheck.settings.settings import CONFIRM

MAX_LINES = 10  # Each costs a run of the test.


@dataclass
class Outcome:
    results: list[Result] = field(default_factory=list)
    failure: str = ""  # Where and how it failed, as the end of a sentence.
    problem: str = ""  # Why it says nothing, as a sentence.


def seconds_allowed(first_run: float) -> float:
    """A wrong value can keep a loop going for ever."""
    return 120 + 50 * first_run


def error_after_traceback(output: str) -> str:
    """The first line of the last error. With no traceback, the last line."""
    _, frame, rest = output.rpartition('\n  File "')
    lines = [line for line in rest.splitlines()[bool(frame) :] if line[:1].strip()] or [""]
    return lines[0 if frame else -1]


def wanting_witness(engine: Engine, results: Iterable[Result]) -> list[Finding]:
    return [one for one in results if isinstance(one, Finding) and _wants_witness(engine, one)]


def _wants_witness(engine: Engine, finding: Finding) -> bool:
    check = engine.checks.get(finding.check)
    return bool(engine.run[CONFIRM] and check and check.confirms)


def confirm(
    engine: Engine,
    findings: Iterable[Finding],
    run_again: Callable[[], Outcome],
    passed: bool,
    unit: str = "test",
) -> Iterator[Finding]:
    """The findings of one test, with their witnesses. `passed`: nothing but findings failed its first run."""
    by_line: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in merged(findings):
        if engine.run.device != "sim":
            yield _not_tried(
                finding, "Only the simulated GPU can hold a stream back (--gpucheck-device=sim)."
            )
        elif finding.silenced:
            yield _not_tried(finding, "The finding is silenced.")
        elif not finding.related:
            yield _not_tried(finding, "The earlier access has no line in Python.")
        else:
            by_line[str(finding.related)].append(finding)

    def run_for(*lines: str) -> Outcome:
        engine.run.confirming = list(lines)
        try:
            return run_again()
        finally:
            engine.run.confirming = None

    control: Outcome | None = None
    for number, (line, own) in enumerate(by_line.items()):
        if number >= MAX_LINES:
            yield from (
                _not_tried(one, f"Only {MAX_LINES} lines are held back for one {unit}.") for one in own
            )
            continue
        outcome = run_for(line)
        if outcome.failure and passed:  # Some tests cannot run twice, whatever the schedule.
            control = control or run_for()
        is_to_blame = bool(outcome.failure and control and not (control.failure or control.problem))
        yield from _judged(own, outcome, is_to_blame, unit)


def with_witnesses(engine: Engine, results: Iterable[Result], confirmed: Iterable[Finding]) -> list[Result]:
    known = {(finding.nodeid, finding.cause): finding.witness for finding in confirmed}
    missing = Witness("not-tried", "The code that has this finding was not run again.")
    return [
        replace(one, witness=known.get((one.nodeid, one.cause), missing))
        if isinstance(one, Finding) and _wants_witness(engine, one)
        else one
        for one in results
    ]


def _judged(findings: Sequence[Finding], outcome: Outcome, is_to_blame: bool, unit: str) -> Iterator[Finding]:
    again = merged((one for one in outcome.results if isinstance(one, Finding)), repeated=True)
    witnesses = {one.cause: one.witness for one in again if one.witness}
    has_difference = any(witness.result == "value-differs" for witness in witnesses.values())
    for finding in findings:
        if not (witness := witnesses.get(finding.cause)):
            stopped = (
                outcome.failure
                and f"The {unit}'s second run did not get this far: it failed {outcome.failure}"
            )
            yield _not_tried(
                finding, outcome.problem or stopped or f"The {unit}'s second run did not have it."
            )
            continue
        if is_to_blame and witness.result == "value-differs":
            witness = Witness("test-fails", f"{witness.text}\nThe {unit} then failed {outcome.failure}")
        elif is_to_blame and not has_difference:
            witness = Witness(
                "test-fails", f"With {finding.related} held back, the {unit} failed {outcome.failure}"
            )
        elif outcome.failure and witness.result == "value-differs":
            witness = replace(witness, text=f"{witness.text}\nThe {unit} also fails with nothing held back.")
        yield replace(finding, witness=witness)


def _not_tried(finding: Finding, reason: str) -> Finding:
    return replace(finding, witness=Witness("not-tried", reason))
