"""Turns a counterexample into a finding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.checks.guards.obligation import Goal, Obligation, as_user_writes
from pytest_gpucheck.checks.guards.python_text import show
from pytest_gpucheck.checks.guards.terms import cone, evaluate, operands_of, variables_in

UNSOUND_GUARD, RECOMPILE = "unsound-guard", "recompile"
_MOST_GUARDS_SHOWN = 5


class Counterexample:
    """An obligation, run in plain Python at the values that refute it."""

    def __init__(
        self, obligation: Obligation, values: Sequence[Any], sources: Sources, test: Location
    ) -> None:
        self.obligation = obligation
        self.terms = obligation.problem.terms
        self.values = values
        self.results = evaluate(self.terms, range(len(self.terms)), values)
        self.names = [as_user_writes(name) for name in obligation.names]
        self._sources = sources
        self._test = test

    def text(self, position: int) -> str:
        return show(self.terms, position, self.names)

    def stack(self, number: int) -> tuple[Location, ...]:
        """With no line of its own, the compiled function's; with none of that either, the test's."""
        stacks = self.obligation.stacks
        return self._sources.stack(stacks[number] or stacks[0]) or (self._test,)

    def at(self, numbers: Sequence[int], values: Sequence[Any]) -> str:
        return ", ".join(f"{self.names[n]} = {values[n]}" for n in numbers if values[n] is not None)

    def details(self, numbers: Sequence[int]) -> dict[str, Any]:
        return {"counterexample": {self.names[number]: self.values[number] for number in numbers}}


def unsound_guard(example: Counterexample, goal: Goal) -> Finding:
    obligation, stack = example.obligation, example.stack(goal.stack)
    numbers = variables_in(example.terms, [goal.condition])
    traced = [variable.traced for variable in obligation.problem.variables]
    wrong_at, traced_at = example.at(numbers, example.values), example.at(numbers, traced)
    subject, right = example.text(goal.subject), example.results[goal.subject]
    while_tracing = f"while tracing at {traced_at}" if traced_at else "while tracing"
    if goal.kind == "decision":
        claim = f"decides differently at {wrong_at}"
        title = (
            f"Decided {while_tracing}: {subject} is {_outcome(example, goal)}. At {wrong_at} it is {right}."
        )
    elif goal.kind == "relation":
        claim = f"is traced for {example.text(goal.condition)}, which is false at {wrong_at}"
        title = f"Assumed {while_tracing}: {example.text(goal.condition)}."
    else:
        claim = f"computes {goal.kind} {example.results[goal.simplified]} instead of {right} at {wrong_at}"
        title = f"Computed {while_tracing}: {subject}."
    evidence = [Evidence(title, stack)]
    for number, place in obligation.origins:
        if number in numbers:
            evidence.append(
                Evidence(f"{example.names[number]} comes from data, at", example.stack(place)[:1])
            )
    step = _first_wrong_step(example, goal)
    if step is not None:
        written, simplified = obligation.problem.steps[step]
        title = (
            f"The first step that went wrong: torch simplified {example.text(written)}, which is "
            f"{example.results[written]} there, to {example.text(simplified)}, which is "
            f"{example.results[simplified]}."
        )
        line = example.stack(obligation.step_stacks[step])[:1]
        is_known = obligation.stacks[obligation.step_stacks[step]] and obligation.step_stacks[step] != 0
        evidence.append(Evidence(title, line if is_known and line != stack[:1] else ()))
    evidence.append(Evidence(_guards_paragraph(example, goal, numbers)))
    suspect = goal.subject if step is None else obligation.problem.steps[step][0]
    code = "exported program" if obligation.kind == "export" else "compiled code"
    return Finding(
        UNSOUND_GUARD,
        f"{stack[0]} {claim}, yet the guards let the {code} run",
        stack[0],
        tuple(evidence),
        why=_why(example, goal, step is not None),
        fix=_workaround(example, numbers, suspect),
        details=example.details(numbers),
    )


def _outcome(example: Counterexample, goal: Goal) -> Any:
    operation, *operands = example.terms[goal.condition]
    if goal.condition == goal.subject:
        return True
    return False if operation == "not" else example.results[operands[1]]


def _first_wrong_step(example: Counterexample, goal: Goal) -> int | None:
    steps = {written: (i, simple) for i, (written, simple) in enumerate(example.obligation.problem.steps)}
    for position in cone(example.terms, [goal.subject]):
        if position in steps and example.results[position] != example.results[steps[position][1]]:
            return steps[position][0]
    return None


def _guards_paragraph(example: Counterexample, goal: Goal, numbers: Sequence[int]) -> str:
    lines = []
    if goal.kind == "decision":
        made, outcome = example.text(goal.simplified), _outcome(example, goal)
        if outcome is not True:
            made = f"not ({made})" if outcome is False else f"{made} == {outcome}"
        lines.append(
            f"The first guard that went wrong: {made}." if goal.guarded else "Torch made no guard for it."
        )
    relevant = [
        as_user_writes(text)
        for position, text in example.obligation.guards
        if set(numbers).intersection(variables_in(example.terms, [position]))
    ]
    if relevant:
        lines.append("The guards that are enforced, and pass:")
        lines += [f"  {text}" for text in relevant[:_MOST_GUARDS_SHOWN]]
        if hidden := relevant[_MOST_GUARDS_SHOWN:]:
            lines.append(f"  and {len(hidden)} more")
    return "\n  ".join(lines) or "No guard is enforced on it."


def _why(example: Counterexample, goal: Goal, has_wrong_step: bool) -> str:
    if goal.kind in ("size", "value"):
        return (
            f"torch holds this {goal.kind} to be {example.text(goal.simplified)}, and a backend that "
            "generates code, such as Inductor, computes it so."
        )
    if has_wrong_step:
        cause = "torch's simplification does not follow Python's arithmetic"
    elif goal.guarded:
        cause = "torch rewrote or dropped the guard before enforcing it"
    else:
        cause = "torch wrongly took it to follow from the other guards"
    return f"{cause}, so the graph is reused where it does not apply, with no error."


def _rewrite(example: Counterexample, suspect: int) -> str:
    """Advice for the last operation under `suspect` that is of a kind that torch gets wrong."""
    for position in reversed(cone(example.terms, [suspect])):
        term = example.terms[position]
        operands = [example.results[operand] for operand in operands_of(term)]
        on_floats = any(isinstance(operand, float) for operand in operands)
        if term[0] == "floordiv" and not on_floats and (operands[1] or 0) < 0:
            return "divide by a positive integer, such as (a + b - 1) // b for -(a // -b)"
        if term[0] == "round" and len(operands) == 2 and not on_floats:
            return "round with //, such as (n + 5) // 10 * 10"
        if term[0] == "mod" and on_floats:
            return "test it in integers, such as n % 4 == 0 for (n / 4) % 1 == 0"
        if term[0] == "truediv" and not on_floats:
            return "divide in integers (//), and test the sign apart if the value can be negative"
        if term[0] in ("add", "sub", "mul", "truediv", "floordiv") and on_floats:
            return "compute it in integers, such as n * 7 // 10 for int(n * 0.7)"
    return ""


def _workaround(example: Counterexample, numbers: Sequence[int], suspect: int) -> str:
    ways = [advice] if (advice := _rewrite(example, suspect)) else []
    variables = example.obligation.problem.variables
    name = next((example.names[n] for n in numbers if variables[n].traced is not None), "")
    tensor, is_size, dim = name.removesuffix(")").rpartition(".size(")
    if not name:
        ways.append("move this code into a function under @torch.compiler.disable")
    elif example.obligation.kind == "export":
        ways.append(f"export {name} as Dim.STATIC, or with a range that leaves out the wrong sizes")
    elif is_size:
        ways.append(f"compile for each size: torch._dynamo.mark_static({tensor}, {dim})")
    else:
        ways.append(f"compile for each value of {name}: torch.compile(..., dynamic=False)")
    return ";\nor ".join(ways) + ".\nThe fault is torch's, and worth reporting to it."


def recompile(example: Counterexample) -> Finding:
    obligation = example.obligation
    numbers = obligation.varied
    failing = [as_user_writes(text) for position, text in obligation.guards if not example.results[position]]
    broken = next((g for g in obligation.goals if example.results[g.condition] in (False, None)), None)
    stack, title = example.stack(0), "The compiled function"
    if any(example.values[n] < 2 and ".size(" in example.names[n] for n in numbers):
        why = "torch compiles sizes 0 and 1 apart from all others."
        fix = "start the range at min=2, or use torch._dynamo.decorators.mark_unbacked on the dimension."
    elif broken and broken.kind == "relation":
        why = f"they were equal in the traced call, so torch assumed {example.text(broken.condition)}."
        fix = (
            "trace with sizes that differ, or use torch._dynamo.mark_dynamic on the dimension. "
            "If they vary together, name both inputs in the marker."
        )
    elif broken and broken.kind == "decision" and broken.guarded:
        stack = example.stack(broken.stack)
        title = (
            f"Specialised here: {example.text(broken.subject)} was {_outcome(example, broken)} while tracing"
        )
        why = "the graph holds only for sizes at which this line decides as it did while tracing."
        fix = (
            "keep Python's control flow and int() off the size (use torch.cond, torch.sym_max or tensor "
            "operations), or narrow the range. If other inputs vary with it, name them in the marker."
        )
    else:
        why = "the guard comes from no line of the function, but from a declared range or an earlier compile."
        fix = "widen the range given to torch._dynamo.mark_dynamic, or narrow the marker's."
    return Finding(
        RECOMPILE,
        f"{stack[0]} makes {example.at(numbers, example.values)} compile again; "
        f"expected one graph for {obligation.claim}",
        stack[0],
        (Evidence(title, stack), Evidence(f"The guard that fails: {failing[0]}")),
        why=why,
        fix=fix,
        details=example.details(numbers),
        enforced=True,
    )
